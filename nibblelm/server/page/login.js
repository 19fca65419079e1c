// The dialog that asks for the API key.

import { page } from "./elements.js";

/** The key that was typed, or null if the dialog was cancelled. */
export async function askForKey(reason) {
  page["login-reason"].textContent = reason;
  page.login.returnValue = "";
  page.login.showModal();
  await new Promise((resolve) => page.login.addEventListener("close", resolve, { once: true }));
  const key = page.login.returnValue ? page.key.value.trim() : null;
  page.key.value = "";
  return key;
}
