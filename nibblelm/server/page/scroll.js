// Following the end of the conversation, unless the reader has scrolled away from it.

import { page } from "./elements.js";

const NEAR_END = 24; // pixels
const GLIDE_MS = 400; // a smooth scroll aims at where the end was when it began

const box = page.scroller;
let isFollowing = true;
let lastTop = 0;
let recentEnd = 0;

/** Makes a change to the conversation, and keeps its end in view. */
export function keepingUp(change) {
  noticeMove(); // its event may not have come yet
  change();
  if (isFollowing) scrollToEnd();
  lastTop = box.scrollTop;
  setTimeout((then) => (recentEnd = then), GLIDE_MS, end());
}

export function scrollToEnd() {
  isFollowing = true;
  box.scrollTop = box.scrollHeight;
  lastTop = box.scrollTop;
}

/** The direction tells what the reader wants. By distance alone, a small move would be undone. */
function noticeMove() {
  const top = box.scrollTop;
  if (top >= end() - 1 || (top > lastTop && top >= recentEnd - NEAR_END)) isFollowing = true;
  else if (top < lastTop) isFollowing = false;
  lastTop = top;
}

function end() {
  return box.scrollHeight - box.clientHeight;
}

box.addEventListener("scroll", noticeMove);
new ResizeObserver(() => keepingUp(() => {})).observe(box); // as when a phone's keyboard opens
