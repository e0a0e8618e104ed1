// The status of a search result, and its pages, pictures and hits.
import { callApi, fetchPreview, runAction } from "./api.js";
import { describeVerdict, FULL_PREVIEW_SIZE, getTitle, renderCard } from "./cards.js";
import { $, cloneTemplate, createButton, createElement, showBlob } from "./dom.js";
import { openInspector } from "./inspector.js";

// In order of precedence. The first three are matches.
const PICTURE_STATUSES = {
  ambiguous: { className: "review", label: "ambiguous", heading: "Ambiguous: several entries fit equally well" },
  same: { className: "found", label: "found", heading: "Found" },
  edited: { className: "found", label: "edited copy", heading: "Found as an edited copy" },
  possible: { className: "review", label: "possible", heading: "Possible match: too little evidence to decide" },
  variant: { className: "review", label: "variant", heading: "A variant of something in the collection" },
  different: { className: "unmatched", label: "not found", heading: "Not found" },
};

// Hits with the verdict `different` only fill the list.
export const selectHits = (result, index) => result.hits.filter((hit) => hit.picture === index && hit.verdict !== "different");

function getPictureStatus(result, index) {
  if (result.pictures[index].ambiguous) return PICTURE_STATUSES.ambiguous;
  const verdicts = new Set(selectHits(result, index).map((hit) => hit.verdict));
  return PICTURE_STATUSES[Object.keys(PICTURE_STATUSES).find((name) => verdicts.has(name)) ?? "different"];
}

export function getResultStatus(result, isFiltered) {
  const statuses = result.pictures.map((_, index) => getPictureStatus(result, index));
  const foundCount = result.pictures.filter((picture) => picture.found).length;
  const status = Object.values(PICTURE_STATUSES).find((candidate) => statuses.includes(candidate)) ?? PICTURE_STATUSES.different;
  if (foundCount && statuses.length > 1) {
    const heading = `Found ${foundCount} of ${statuses.length} pictures`;
    if (foundCount < statuses.length) return { className: "review", label: "partly found", heading };
    return { ...status, heading: status === PICTURE_STATUSES.ambiguous ? `${heading}, some of them ambiguous` : heading };
  }
  if (status !== PICTURE_STATUSES.different) return status;
  if (result.truncated) return { className: "review", label: "incomplete", heading: "No match in the part that was examined" };
  return isFiltered ? { ...status, heading: "Not found among the entries that pass the filter" } : status;
}

export function renderPages(file, result, signal) {
  return [...Map.groupBy(result.pictures.keys(), (index) => result.pictures[index].page)].map(([pageNumber, indexes]) => {
    const section = cloneTemplate("page");
    const [frame, caption] = $("figure", section).children;
    const image = $("img", frame);
    image.alt = `Page ${pageNumber} of your file`;
    caption.textContent = `${file.name}, page ${pageNumber} `;
    const page = result.pages.find((rendered) => rendered.page === pageNumber);
    if (page) {
      image.src = page.image;
      frame.hidden = false;
      drawOutlines($("svg", frame), page, result, indexes);
    } else {
      // A response has only the first pages of a long document.
      const showPage = async () => {
        const { blob, width, height } = await fetchRenderedPage(file, pageNumber, signal);
        showBlob(image, blob);
        drawOutlines($("svg", frame), { width, height }, result, indexes);
        frame.hidden = false;
        $("button", caption).remove();
      };
      caption.append(createButton("Show this page", () => runAction(showPage)));
    }
    $(".pictures", section).append(...indexes.map((index) => renderPicture(file, result, index, signal)));
    return section;
  });
}

function fetchRenderedPage(image, page, signal) {
  const read = async (response) => {
    const [width, height] = response.headers.get("Qbli-Page-Size").split("x");
    return { blob: await response.blob(), width, height };
  };
  return callApi("render", { form: { image, page }, signal, read });
}

function drawOutlines(svg, { width, height }, result, indexes) {
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  const appendShape = (tag, attributes) => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    return shape;
  };
  for (const index of indexes) {
    const { corners } = result.pictures[index];
    const { className } = getPictureStatus(result, index);
    appendShape("polygon", { points: corners.join(" "), class: className });
    if (result.pictures.length === 1) continue;
    const size = width / (indexes.length > 8 ? 24 : 14);
    const [x, y] = [0, 1].map((axis) => Math.max(0, Math.min(...corners.map((corner) => corner[axis]))));
    appendShape("text", { x: x + size / 4, y: y + size, "font-size": size, "stroke-width": size / 5 }).textContent = index + 1;
  }
}

function renderPicture(file, result, index, signal) {
  const { className, heading } = getPictureStatus(result, index);
  const hits = selectHits(result, index);
  const alignedHits = hits.filter((hit) => hit.corners);
  const members = alignedHits.map((hit) => ({
    title: `${getTitle(hit)}. ${describeVerdict(hit)}`,
    captions: ["The entry", `${file.name}, aligned`],
    load: async (signal) => ({ original: await fetchPreview(hit.id, FULL_PREVIEW_SIZE, signal), copy: file, page: hit.page, match: hit }),
  }));
  const cards = hits.map((hit) => {
    const onInspect = hit.corners && (() => openInspector(members, alignedHits.indexOf(hit)));
    const card = renderCard(hit, { label: describeVerdict(hit), differences: hit.differences, onInspect, signal });
    card.classList.toggle("match", hit.match === true && !result.pictures[index].ambiguous);
    return card;
  });
  const isNumbered = result.pictures.length > 1;
  const title = createElement("h3", { className: isNumbered ? className : "note" }, isNumbered ? `${index + 1}. ${heading}` : "In the collection");
  return createElement("div", { hidden: !isNumbered && !cards.length }, title, createElement("ol", {}, ...cards));
}
