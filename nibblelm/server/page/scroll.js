// Following the end of the conversation, unless the reader has scrolled away from it.

import { page } from "./elements.js";

const NEAR_END = 32; // pixels; the end may move on by a line while the reader scrolls to it

const box = page.scroller;
let isFollowing = true;
let lastTop = 0;

/** Makes a change to the conversation, and keeps its end in view. */
export function keepingUp(change) {
  noticeMove(); // its event may not have come yet
  change();
  if (isFollowing) scrollToEnd();
  lastTop = box.scrollTop;
}

export function scrollToEnd() {
  isFollowing = true;
  box.scrollTop = box.scrollHeight;
  lastTop = box.scrollTop;
}

/** The direction tells what the reader wants. By distance alone, a small move would be undone. */
function noticeMove() {
  const below = box.scrollHeight - box.clientHeight - box.scrollTop;
  if (box.scrollTop < lastTop && below > 1) isFollowing = false;
  if (box.scrollTop > lastTop && below < NEAR_END) isFollowing = true;
  lastTop = box.scrollTop;
}

box.addEventListener("scroll", noticeMove);
new ResizeObserver(() => keepingUp(() => {})).observe(box); // as when a phone's keyboard opens
