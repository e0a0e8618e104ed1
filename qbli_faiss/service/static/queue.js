// The queue of files: their searches, the selected one's result, and the reports.
import { callApi, fetchBlob, reportFailure, runAction, toJsonFile } from "./api.js";
import { $, createButton, createElement, formatCount, saveBlob } from "./dom.js";
import { activeFilter, filterEvents } from "./filter.js";
import { getResultStatus, renderPages, selectHits } from "./result.js";

const CONCURRENT_SEARCHES = 2;
const HIT_COUNT = 12;
const MAX_HIT_COUNT = 1000;
const REPORT_PAGE_SIZE = 420;
// Any other failure concerns every file, and pauses the queue.
const FILE_ERROR_STATUSES = [400, 408, 413, 422, 500, 504];
const WAITING = { className: "note", label: "waiting", heading: "Searching…" };
const PAUSED = { className: "note", label: "paused", heading: "Not searched yet" };
const FILTERED_OUT = { className: "error", label: "not searched", heading: "Not searched: no entry passes the filter" };
const FAILED = { className: "error", label: "failed", heading: "This file could not be searched" };

// An item has its `file`, `hitCount` and list `button`; a `controller` while it is searched; and then a `result` or `error`.
let items = [];
let selectedItem = null;
let isPaused = false;
let viewController = new AbortController();
let hasKeypoints = true;

export const setCollectionMethods = (methods) => (hasKeypoints = methods.includes("keypoints"));

function getItemStatus({ result, error }) {
  if (activeFilter.passCount === 0) return FILTERED_OUT;
  if (error) return FAILED;
  return result ? getResultStatus(result, Boolean(activeFilter.label)) : isPaused ? PAUSED : WAITING;
}

export function addFiles(files) {
  const newItems = files.map((file) => {
    const item = { file, hitCount: HIT_COUNT };
    item.button = createButton(createElement("span", {}, file.name), () => selectItem(item));
    item.button.append(" ", createElement("b"));
    $("#queue ol").append(createElement("li", {}, item.button));
    return item;
  });
  if (!newItems.length) return;
  items = items.concat(newItems);
  $("#workspace").hidden = false;
  selectItem(newItems[0]);
  resetItems(newItems);
}

function resetItems(changedItems) {
  for (const item of changedItems) {
    item.controller?.abort();
    item.controller = item.result = item.error = null;
  }
  updateItems(changedItems);
  startSearches();
}

function resumeQueue() {
  isPaused = false;
  resetItems(items.filter((item) => !(item.result || item.error || item.controller)));
}

function startSearches() {
  if (isPaused || activeFilter.passCount === 0) return;
  const freeCount = CONCURRENT_SEARCHES - items.filter((item) => item.controller).length;
  const waitingItems = new Set([selectedItem, ...items].filter((item) => item && !(item.result || item.error || item.controller)));
  for (const item of [...waitingItems].slice(0, Math.max(0, freeCount))) searchItem(item);
}

async function searchItem(item) {
  const { signal } = (item.controller = new AbortController());
  const { where, text } = activeFilter;
  const form = { image: item.file, k: item.hitCount, pages: true, text: text ?? "", where: where ? JSON.stringify(where) : "" };
  const outcome = await callApi("search", { form, signal }).then((result) => ({ result }), (error) => ({ error }));
  // `fetch` fails in the same way for a file that has been moved as for a stopped service.
  const isReadable = !outcome.error || (await item.file.slice(0, 1).arrayBuffer().catch(() => null));
  if (signal.aborted) return;
  item.controller = null;
  if (!isReadable) item.error = `${item.file.name} has been moved or changed. Add it again.`;
  else if (outcome.result) item.result = outcome.result;
  else if (FILE_ERROR_STATUSES.includes(outcome.error.status)) item.error = outcome.error.message;
  else {
    isPaused = true;
    reportFailure(outcome.error, resumeQueue);
  }
  updateItems(isPaused ? items.filter((other) => other === item || !other.result) : [item]);
  startSearches();
}

function updateItems(changedItems) {
  for (const item of changedItems) {
    item.status = getItemStatus(item);
    Object.assign($("b", item.button), { textContent: item.status.label, className: item.status.className });
  }
  const counts = [...Map.groupBy(items, (item) => item.status.label)].map(([label, group]) => `${group.length} ${label}`);
  $("#queue-summary").textContent = `${formatCount(items.length, "file")}: ${counts.join(", ")}`;
  $("#download-csv").disabled = $("#download-html").disabled = !items.every((item) => item.result || item.error);
  $("#previous-file").hidden = $("#next-file").hidden = items.length < 2;
  if (changedItems.includes(selectedItem)) renderSelectedItem();
}

function selectItem(item) {
  selectedItem?.button.removeAttribute("aria-current");
  (selectedItem = item).button.ariaCurrent = "true";
  const list = $("#queue ol");
  list.scrollTop = Math.min(Math.max(list.scrollTop, item.button.offsetTop + item.button.offsetHeight - list.clientHeight), item.button.offsetTop);
  renderSelectedItem();
}

function renderSelectedItem() {
  viewController.abort();
  viewController = new AbortController();
  const { className, heading } = getItemStatus(selectedItem);
  const { file, result } = selectedItem;
  Object.assign($("#status"), { textContent: heading, className });
  $("#notices").replaceChildren(...listNotices(selectedItem).map((parts) => createElement("p", { className: "notice" }, ...parts)));
  $("#pages").replaceChildren(...(result ? renderPages(file, result, viewController.signal) : []));
}

function listNotices(item) {
  const { result, error, hitCount } = item;
  if (error) return [[`${error} `, createButton("Try again", () => resetItems([item]))]];
  if (!result) return [];
  const notices = [];
  if (result.truncated) notices.push(["The timeout or a size limit left part of this file unexamined. Search its pages or parts separately."]);
  if (result.pictures.some((_, index) => selectHits(result, index).length === hitCount)) {
    const showMore = () => resetItems([Object.assign(item, { hitCount: Math.min(10 * hitCount, MAX_HIT_COUNT) })]);
    notices.push([`Only the best ${hitCount} entries of a picture are shown. `, ...(hitCount < MAX_HIT_COUNT ? [createButton("Show more", showMore)] : [])]);
  }
  if (!hasKeypoints && !result.pictures.every((picture) => picture.found)) {
    notices.push(["This collection has no keypoint index, so it can miss partial or edited copies."]);
  }
  return notices;
}

async function reducePage(page) {
  const image = createElement("img", { src: page.image });
  await image.decode();
  const scale = Math.min(1, REPORT_PAGE_SIZE / Math.max(image.width, image.height));
  const canvas = createElement("canvas", { width: Math.ceil(scale * image.width), height: Math.ceil(scale * image.height) });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(image, 0, 0, canvas.width, canvas.height);
  return { ...page, image: canvas.toDataURL("image/jpeg", 0.8) };
}

async function downloadReport(format) {
  const [{ where, text }, queries] = [activeFilter, []];
  for (const { file, result, error } of items.map((item) => ({ ...item }))) {
    const pages = [];
    if (format === "html") for (const page of result?.pages ?? []) pages.push(await reducePage(page));
    const hits = result?.hits.filter((hit) => hit.verdict !== "different");
    queries.push(result ? { query: file.name, hits, pictures: result.pictures, truncated: result.truncated, pages } : { query: file.name, error: error ?? PAUSED.heading });
  }
  saveBlob(await fetchBlob("reports/search", { form: { content: toJsonFile({ queries, where, text }), format } }), `results.${format}`);
}

const stepSelection = (offset) => selectItem(items.at((items.indexOf(selectedItem) + offset) % items.length));

filterEvents.addEventListener("change", () => resetItems(items));
$("#previous-file").onclick = () => stepSelection(-1);
$("#next-file").onclick = () => stepSelection(1);
for (const format of ["csv", "html"]) $(`#download-${format}`).onclick = () => runAction(() => downloadReport(format));
$("#clear-queue").onclick = () => {
  for (const item of items.splice(0)) item.controller?.abort();
  selectedItem = null;
  $("#queue ol").replaceChildren();
  $("#workspace").hidden = true;
  $("#file").focus();
};
