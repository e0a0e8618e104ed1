// The review of duplicate groups. Decisions stay in this tab until they are exported.
import { ApiError, callApi, fetchBlob, fetchPreview, runAction, toJsonFile } from "./api.js";
import { describeVerdict, FULL_PREVIEW_SIZE, getTitle, renderCard } from "./cards.js";
import { $, announce, createButton, createElement, formatCount, overrideEvent, saveBlob } from "./dom.js";
import { activeFilter } from "./filter.js";
import { openInspector } from "./inspector.js";

const GROUPS_PER_STEP = 10;
const MEMBERS_PER_STEP = 24;
const EXPORTED_FIELDS = ["id", "verdict", "width", "height", "file_size", "source", "page"];

let groups = [];
let maxShownCount = 0;
let controller = new AbortController();
let hasUnexportedDecisions = false;
const decisions = new Map(); // by id

async function* readJsonLines(response) {
  let partialLine = "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function findDuplicates() {
  if (hasUnexportedDecisions && !confirm("Discard the decisions that you have not exported?")) return;
  controller.abort();
  const { signal } = (controller = new AbortController());
  const { where, text, label, passCount } = activeFilter;
  [groups, maxShownCount, hasUnexportedDecisions] = [[], GROUPS_PER_STEP, false];
  decisions.clear();
  $("#groups").replaceChildren();
  showGroups();
  const showStatus = (state) => ($("#scan-status").textContent = `${formatCount(groups.length, "group")}. ${state}${label && ` Filter: ${label}.`}`);
  if (passCount === 0) return void ($("#scan-status").textContent = "Nothing was compared: no entry passes the filter.");
  let progress = "";
  const read = async (response) => {
    for await (const { members, completed, total, finished } of readJsonLines(response)) {
      if (finished) return showStatus("The scan is complete.");
      if (members) groups.push(members);
      else progress = ` after ${completed.toLocaleString("en")} of ${formatCount(total, "entry", "entries")}`;
      showStatus(`Still scanning${progress}…`);
      showGroups();
    }
    throw new ApiError("The scan ended early. The service’s log has the cause.");
  };
  showStatus("Scanning…");
  $("#stop-scan").hidden = false;
  try {
    await callApi("duplicates", { json: { where, text, include: new FormData($("#duplicates form")).getAll("include") }, signal, read });
  } catch (error) {
    if (signal === controller.signal) showStatus(`The scan is incomplete: it stopped${progress}.`);
    throw error;
  } finally {
    if (signal === controller.signal) $("#stop-scan").hidden = true;
  }
}

function showGroups() {
  for (let index = $("#groups").childElementCount; index < Math.min(groups.length, maxShownCount); index++) {
    $("#groups").append(renderGroup(groups[index], index));
  }
  const hiddenCount = groups.length - maxShownCount;
  Object.assign($("#more-groups"), { hidden: hiddenCount <= 0, textContent: `Show more of the ${formatCount(hiddenCount, "other group")}` });
  $("#export-decisions").disabled = !groups.length;
}

function createInspectorMember(best, member) {
  return {
    title: `${getTitle(member)}. ${describeVerdict(member)}`,
    captions: [`${getTitle(best)}, the best copy`, `${getTitle(member)}, aligned`],
    async load(signal) {
      const [original, copy] = await Promise.all([best, member].map(({ id }) => fetchPreview(id, FULL_PREVIEW_SIZE, signal)));
      const comparison = await callApi("compare", { form: { a: original, b: copy }, signal });
      return { original, copy, page: 1, match: { ...comparison, differences: member.differences } };
    },
  };
}

function renderGroup(members, groupIndex) {
  const [best, ...others] = members;
  const inspectorMembers = others.map((member) => createInspectorMember(best, member));
  const list = createElement("ol");
  const decide = (changes) => {
    const getDecision = (member) => changes.get(member) ?? decisions.get(member.id);
    if (members.every((member) => getDecision(member) === "remove")) announce("Keep at least one entry of a group.");
    else for (const [member, decision] of changes) decisions.set(member.id, decision);
    hasUnexportedDecisions = true;
    list.querySelectorAll("select").forEach((select, index) => (select.value = decisions.get(members[index].id) ?? "undecided"));
  };
  const renderMember = (member, index) => {
    const size = `${member.width} × ${member.height}${member.file_size ? `, ${formatCount(member.file_size, "byte")}` : ""}`;
    const card = renderCard(member, {
      label: index ? describeVerdict(member) + (member.verdict === "same" ? "" : ": review before removing") : "Best copy",
      facts: [["size", size], ...(member.source && member.source !== member.id ? [["source", member.source]] : [])],
      onInspect: index ? () => openInspector(inspectorMembers, index - 1) : null,
    });
    card.classList.toggle("match", !index);
    const select = createElement("select", {}, ...["undecided", "keep", "remove"].map((name) => new Option(name)));
    Object.assign(select, { value: decisions.get(member.id) ?? "undecided", onchange: () => decide(new Map([[member, select.value]])) });
    $(".actions", card).before(createElement("label", {}, "Decision ", select));
    return card;
  };
  const showMembers = () => {
    const start = list.childElementCount;
    list.append(...members.slice(start, start + MEMBERS_PER_STEP).map((member, offset) => renderMember(member, start + offset)));
    const hiddenCount = members.length - list.childElementCount;
    Object.assign(moreButton, { hidden: !hiddenCount, textContent: `Show more of the ${formatCount(hiddenCount, "other entry", "other entries")}` });
  };
  const moreButton = createButton("", showMembers);
  showMembers();
  // An edit, a variant or a possible copy stays undecided.
  const keepBest = () => decide(new Map([[best, "keep"], ...others.filter((member) => member.verdict === "same").map((member) => [member, "remove"])]));
  const heading = createElement("h3", {}, `Group ${groupIndex + 1}: ${members.length} entries`);
  const buttons = others.some((member) => member.verdict === "same") ? [createButton("Keep the best, mark its copies for removal", keepBest)] : [];
  return createElement("div", { className: "group" }, createElement("div", { className: "controls" }, heading, ...buttons), list, moreButton);
}

async function exportDecisions() {
  const toRow = (member) => ({ ...Object.fromEntries(EXPORTED_FIELDS.map((name) => [name, member[name]])), decision: decisions.get(member.id) ?? "undecided" });
  const content = toJsonFile(groups.map((members) => members.map(toRow)));
  saveBlob(await fetchBlob("reports/duplicates", { form: { content } }), "decisions.csv");
  hasUnexportedDecisions = false;
}

overrideEvent($("#duplicates form"), "submit", () => runAction(findDuplicates));
$("#stop-scan").onclick = () => controller.abort();
$("#export-decisions").onclick = () => runAction(exportDecisions);
$("#more-groups").onclick = () => {
  maxShownCount += GROUPS_PER_STEP;
  showGroups();
};
addEventListener("beforeunload", (event) => hasUnexportedDecisions && event.preventDefault());
