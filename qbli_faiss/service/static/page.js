// The entry point: navigation between the views, and the ways to add files.
import { callApi, runAction } from "./api.js";
import { FULL_PREVIEW_SIZE, renderCard } from "./cards.js";
import { $, createElement, formatCount, overrideEvent } from "./dom.js";
import "./duplicates.js";
import { addFiles, setCollectionMethods } from "./queue.js";

async function loadCollectionInfo() {
  const { count, methods } = await callApi("info");
  setCollectionMethods(methods);
  $("#count").textContent = `among ${formatCount(count, "picture")}`;
}

async function showView() {
  const hash = location.hash;
  const encodedId = hash.match(/^#entry\/([\w%.~!*'()-]+)$/)?.[1];
  const viewId = encodedId ? "entry" : hash === "#duplicates" ? "duplicates" : "search";
  for (const view of document.querySelectorAll(".view")) view.hidden = view.id !== viewId;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${viewId}` ? "page" : null;
  $("#filter").hidden = Boolean(encodedId);
  $("#entry").replaceChildren();
  if (!encodedId) return;
  const entry = await callApi(`entries/${encodedId}`);
  if (hash !== location.hash) return;
  const facts = [...(entry.width ? [["size", `${entry.width} × ${entry.height}`]] : []), ...(entry.source ? [["source", entry.source]] : [])];
  $("#entry").replaceChildren(createElement("ol", {}, renderCard(entry, { facts, side: FULL_PREVIEW_SIZE })));
}

async function* listFiles(entry) {
  if (entry.isFile) {
    // Files in different directories can have the same name, so each is named by its path.
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return yield new File([file], entry.fullPath.slice(1));
  }
  const reader = entry.createReader();
  for (let children; (children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    for (const child of children) yield* listFiles(child);
  }
}

function enqueueFiles(files) {
  if (!files.length) return;
  if ($("#search").hidden) location.hash = "search";
  addFiles([...files]);
}

function enqueueDroppedItems({ items }) {
  // The items are readable only during the event.
  const sources = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  runAction(async () => {
    const lists = await Promise.all(sources.map(([entry, file]) => (entry?.isDirectory ? Array.fromAsync(listFiles(entry)) : [file])));
    enqueueFiles(lists.flat());
  });
}

$("#file").addEventListener("change", (event) => {
  enqueueFiles(event.target.files);
  event.target.value = "";
});
document.addEventListener("paste", (event) => enqueueFiles(event.clipboardData.files));
overrideEvent(document, "dragover", () => document.body.classList.add("dragging"));
overrideEvent(document, "dragleave", () => document.body.classList.remove("dragging"));
overrideEvent(document, "drop", (event) => {
  document.body.classList.remove("dragging");
  enqueueDroppedItems(event.dataTransfer);
});
addEventListener("hashchange", () => runAction(showView));
runAction(loadCollectionInfo);
runAction(showView);
