// The area that shows one thing at a time: a message, a preview or a result.

import { find, setIcon, setText } from "../dom.js";

const screen = find("#screen");

function showOnly(selector) {
  for (const element of screen.children) element.hidden = !element.matches(selector);
}

function stopPlayers() {
  for (const player of screen.querySelectorAll("video[src], audio[src]")) {
    player.removeAttribute("src");
    player.load();
  }
}

export function showMessage(text, icon) {
  stopPlayers();
  setText(find(".message p", screen), text);
  setIcon(find(".message svg", screen), icon);
  showOnly(".message");
}

export function showPreview(url) {
  find(".preview", screen).src = url;
  showOnly(".preview");
}

// `player` is "img", "video" or "audio".
export function showResult(player, url, description) {
  stopPlayers();
  const element = find(`${player}.result`, screen);
  element.src = url;
  element[player === "img" ? "alt" : "ariaLabel"] = description;
  showOnly(player === "audio" ? ".sound" : `${player}.result`);
}

find("video", screen).autoplay = !matchMedia("(prefers-reduced-motion: reduce)").matches;
for (const player of screen.querySelectorAll(".result")) {
  player.addEventListener("error", () => showMessage("This browser cannot play the result. You can download it.", "download"));
}
