// Server data is inserted as text, never as markup.
export const $ = (selector, parent = document) => parent.querySelector(selector);
export const cloneTemplate = (name) => $(`#${name}-template`).content.firstElementChild.cloneNode(true);
export const formatCount = (count, singular, plural = `${singular}s`) => `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createButton = (label, onclick) => createElement("button", { type: "button", onclick }, label);

export function overrideEvent(target, type, handler) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    handler(event);
  });
}

export function showBlob(image, blob) {
  const url = (image.src = URL.createObjectURL(blob));
  for (const type of ["load", "error"]) image.addEventListener(type, () => setTimeout(URL.revokeObjectURL, 1000, url), { once: true });
}

export function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: name }).click();
  setTimeout(URL.revokeObjectURL, 60_000, href);
}

let announcementTimer;

export function announce(text) {
  $("#announcement").textContent = text;
  clearTimeout(announcementTimer);
  announcementTimer = setTimeout(() => ($("#announcement").textContent = ""), 6000);
}

export function markDifferences(container, differences) {
  container.replaceChildren(
    ...differences.map(({ kind, region: [left, top, right, bottom] }) => {
      const outline = createElement("div", { className: "difference", title: `Differs in ${kind}` });
      outline.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
      return outline;
    }),
  );
}
