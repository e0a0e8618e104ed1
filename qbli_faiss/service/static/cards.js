// The card of a hit, an entry or a member of a duplicate group.
import { encodeId, fetchPreview, runAction } from "./api.js";
import { $, announce, cloneTemplate, createButton, createElement, markDifferences, saveBlob, showBlob } from "./dom.js";

export const CARD_PREVIEW_SIZE = 512;
export const FULL_PREVIEW_SIZE = 2048;
const VERDICT_LABELS = {
  same: "Same image",
  edited: "Edited copy",
  variant: "A variant, not the same item",
  possible: "Possible match",
};

const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const findTitleField = (metadata) => Object.keys(metadata).find((name) => /^(object[ _]?)?title$/i.test(name) && metadata[name]);

export function getTitle({ id, source, metadata }) {
  const field = findTitleField(metadata);
  if (field) return formatValue(metadata[field]);
  const [, path, page] = id.match(/^(.*?)(?:#page=(\d+))?$/s);
  const name = source || /^\/|:\/\//.test(path) ? (source ?? path).split("/").at(-1) : path;
  return page ? `${name}, page ${page}` : name;
}

export function describeVerdict({ verdict, score, differences }) {
  if (!verdict) return "Not verified: this entry has no image";
  const kinds = [...new Set(differences.map(({ kind }) => kind))].join(" and ");
  return [VERDICT_LABELS[verdict], score && `score ${score.toFixed(2)}`, kinds && `differs in ${kinds}`].filter(Boolean).join(", ");
}

// `label` goes below the title, `facts` are pairs of name and text, and `signal` cancels the preview's request.
export function renderCard(entry, { label = "", facts = [], differences = [], onInspect, signal, side = CARD_PREVIEW_SIZE }) {
  const card = cloneTemplate("card");
  const title = getTitle(entry);
  const titleField = findTitleField(entry.metadata);
  $("h4", card).textContent = title;
  $(".verdict", card).textContent = label;
  const fields = Object.entries(entry.metadata).filter(([name]) => name !== titleField);
  for (const [name, value] of [["id", entry.id], ...facts, ...fields]) {
    $("dl", card).append(createElement("dt", {}, name), createElement("dd", {}, formatValue(value)));
  }
  markDifferences($(".marks", card), differences);
  loadPreview($(".preview", card), entry, side, signal);
  Object.assign($(".inspect", card), { hidden: !onInspect, onclick: onInspect });
  $("a", card).href = `#entry/${encodeId(entry.id)}`;
  $(".copy-id", card).onclick = () => copyText($("dd", card));
  $(".download-preview", card).onclick = () =>
    runAction(async () => saveBlob(await fetchPreview(entry.id, FULL_PREVIEW_SIZE), `${title.slice(0, 100).replace(/\.[a-z]{3,4}$/i, "")}.jpg`));
  return card;
}

async function loadPreview(container, entry, side, signal) {
  const image = $("img", container);
  $(".note", container)?.remove();
  try {
    showBlob(image, await fetchPreview(entry.id, side, signal));
    image.alt = `Preview of ${getTitle(entry)}`;
  } catch (error) {
    const retryButtons = error.status === 404 ? [] : [createButton("Try again", () => loadPreview(container, entry, side, signal))];
    container.append(createElement("p", { className: "note" }, "No preview ", ...retryButtons));
  }
}

async function copyText(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    announce("Copied the id.");
  } catch {
    // The clipboard needs HTTPS or localhost.
    getSelection().selectAllChildren(element);
    announce("The id is selected: copy it with your keyboard or menu.");
  }
}
