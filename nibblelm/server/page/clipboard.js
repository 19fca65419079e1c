// The Copy buttons.

import { page } from "./elements.js";

const FEEDBACK_MS = 1500;

export async function copy(text, button) {
  const isCopied = await write(text);
  button.focus({ preventScroll: true });
  button.textContent = page.status.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => {
    button.textContent = "Copy";
    page.status.textContent = "";
  }, FEEDBACK_MS);
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers give that API only to HTTPS and localhost, and not to a device on the local network.
    const field = document.createElement("textarea");
    Object.assign(field, { value: text, readOnly: true, className: "unseen" });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    return isCopied;
  }
}
