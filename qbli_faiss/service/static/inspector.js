// Shows an entry and a copy in one geometry, with a shared zoom and pan. The service aligns them.
import { fetchBlob } from "./api.js";
import { FULL_PREVIEW_SIZE } from "./cards.js";
import { $, markDifferences, overrideEvent, showBlob } from "./dom.js";

const MAX_ZOOM = 16;
const ZOOM_STEP = 1.5;
const PAN_STEP = 0.1;
const dialog = $("#inspector");
const viewports = $("#viewports");
const pointers = new Map();

let members = [];
let memberIndex = 0;
let controller = new AbortController();
// `x` and `y` are the point of the image at the center of a viewport, in 0..1.
let view = { zoom: 1, x: 0.5, y: 0.5 };

// A member has a `title`, two `captions`, and `load(signal)`, which resolves to the blobs `original` and `copy`,
// the copy's `page`, and a hit or comparison as `match`.
export function openInspector(newMembers, index) {
  members = newMembers;
  setView({ zoom: 1 });
  dialog.showModal();
  showMember(index);
}

async function showMember(index) {
  controller.abort();
  const { signal } = (controller = new AbortController());
  const { title, captions, load } = members[(memberIndex = (index + members.length) % members.length)];
  $("#inspector-title").textContent = members.length > 1 ? `${memberIndex + 1} of ${members.length}: ${title}` : title;
  $("#previous-member").hidden = $("#next-member").hidden = members.length < 2;
  viewports.querySelectorAll("figcaption").forEach((caption, n) => (caption.textContent = captions[n]));
  $("#inspector-error").hidden = true;
  viewports.ariaBusy = "true";
  try {
    const { original, copy, page, match } = await load(signal);
    const { width, height } = await createImageBitmap(original);
    const size = [width, height].map((length) => Math.ceil((length * FULL_PREVIEW_SIZE) / Math.max(width, height)));
    const form = { image: copy, page };
    if (match.corners) form.alignment = JSON.stringify({ corners: match.corners, region: match.region, negative: match.negative, size });
    else $("#copy figcaption").append(" (could not be aligned)");
    const alignedCopy = await fetchBlob("render", { form, signal });
    viewports.style.setProperty("--aspect", width / height);
    showBlob($("#original img"), original);
    for (const image of [$(".overlay"), $("#copy img")]) showBlob(image, alignedCopy);
    for (const marks of viewports.querySelectorAll(".marks")) markDifferences(marks, match.differences);
    viewports.ariaBusy = "false";
  } catch (error) {
    if (signal.aborted) return;
    $("#inspector-error p").textContent = error.message;
    $("#inspector-error").hidden = false;
  }
}

function setView(changes) {
  view = { ...view, ...changes };
  view.zoom = Math.min(Math.max(view.zoom, 1), MAX_ZOOM);
  const [stage, viewport] = [$(".stage", viewports), $(".viewport", viewports)];
  for (const [axis, length] of [["x", "offsetWidth"], ["y", "offsetHeight"]]) {
    const margin = Math.min(0.5, viewport[length] / stage[length] / view.zoom / 2 || 0.5);
    view[axis] = Math.min(Math.max(view[axis], margin), 1 - margin);
  }
  for (const [name, value] of Object.entries(view)) viewports.style.setProperty(`--${name}`, value);
}

// The point of the image under `event`, if there is one, stays where it is.
function zoomBy(factor, event) {
  const zoom = Math.min(Math.max(view.zoom * factor, 1), MAX_ZOOM);
  const box = event?.target.closest(".viewport")?.firstElementChild.getBoundingClientRect();
  const [x, y] = box ? [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height] : [view.x, view.y];
  setView({ zoom, x: x + ((view.x - x) * view.zoom) / zoom, y: y + ((view.y - y) * view.zoom) / zoom });
}

function updateMode() {
  const isBlend = $("[name=mode]:checked").value === "blend";
  viewports.classList.toggle("blend", isBlend);
  viewports.classList.toggle("unmarked", !$("#mark-differences").checked);
  viewports.style.setProperty("--opacity", $("#blend").value / 100);
  $("#blend").disabled = !isBlend;
}

function movePointer(event) {
  const previous = pointers.get(event.pointerId);
  if (!previous) return;
  pointers.set(event.pointerId, event);
  const other = [...pointers.values()].find((pointer) => pointer !== event);
  if (other) {
    const getDistance = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
    return zoomBy(getDistance(event) / getDistance(previous));
  }
  const { width, height } = $(".stage", viewports).getBoundingClientRect();
  setView({ x: view.x - (event.clientX - previous.clientX) / width, y: view.y - (event.clientY - previous.clientY) / height });
}

const panBy = (x, y) => setView({ x: view.x + (x * PAN_STEP) / view.zoom, y: view.y + (y * PAN_STEP) / view.zoom });
const KEY_ACTIONS = {
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP),
  "-": () => zoomBy(1 / ZOOM_STEP),
  0: () => setView({ zoom: 1 }),
  ArrowLeft: () => panBy(-1, 0),
  ArrowRight: () => panBy(1, 0),
  ArrowUp: () => panBy(0, -1),
  ArrowDown: () => panBy(0, 1),
};

viewports.addEventListener("keydown", (event) => {
  if (!Object.hasOwn(KEY_ACTIONS, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEY_ACTIONS[event.key]();
});
overrideEvent(viewports, "wheel", (event) => zoomBy(ZOOM_STEP ** (-event.deltaY / 100), event));
overrideEvent(viewports, "dragstart", () => {});
viewports.addEventListener("pointerdown", (event) => {
  viewports.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
});
viewports.addEventListener("pointermove", movePointer);
viewports.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
dialog.addEventListener("input", updateMode);
dialog.addEventListener("close", () => dialog.open || controller.abort());
$("#zoom-in").onclick = KEY_ACTIONS["+"];
$("#zoom-out").onclick = KEY_ACTIONS["-"];
$("#zoom-reset").onclick = KEY_ACTIONS[0];
$("#previous-member").onclick = () => showMember(memberIndex - 1);
$("#next-member").onclick = () => showMember(memberIndex + 1);
$("#inspector-error button").onclick = () => showMember(memberIndex);
$("#close-inspector").onclick = () => dialog.close();
updateMode();
