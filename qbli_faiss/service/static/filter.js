// The filter form. `activeFilter` changes only when the service has accepted it.
import { callApi, runAction } from "./api.js";
import { $, cloneTemplate, createElement, formatCount, overrideEvent } from "./dom.js";

// "007" and "1901.10" stay text, so that they do not equal 7 and 1901.1.
const listReadings = (text) => [text, ...[Number(text), true, false].filter((value) => String(value) === text && value === value)];
const parseBound = (text) => (/^-?\d+(\.\d+)?$/.test(text) ? Number(text) : text);
const OPERATORS = {
  is: (text) => ({ $in: listReadings(text) }),
  "is not": (text) => ({ $nin: listReadings(text) }),
  "is at least": (text) => ({ $gte: parseBound(text) }),
  "is at most": (text) => ({ $lte: parseBound(text) }),
  "has a value": () => ({ $exists: true }),
  "has no value": () => ({ $exists: false }),
};

// `passCount` is null without a filter.
export let activeFilter = { where: null, text: null, label: "", passCount: null };
export const filterEvents = new EventTarget();
let applicationCount = 0;

async function addCondition() {
  const { fields } = await callApi("fields");
  if (!fields.length) return $("#conditions").replaceChildren(createElement("p", {}, "No entry has metadata."));
  const row = cloneTemplate("condition");
  const [field, operator, operand, removeButton] = row.querySelectorAll("select, input, button");
  field.append(...fields.map((name) => new Option(name, name)));
  operator.append(...Object.keys(OPERATORS).map((name) => new Option(name)));
  operator.onchange = () => (operand.disabled = !OPERATORS[operator.value].length);
  removeButton.onclick = () => {
    row.remove();
    $("#add-condition").focus();
  };
  $("#conditions").append(row);
  field.focus();
}

export async function applyFilter() {
  const applicationId = ++applicationCount;
  const conditions = [...document.querySelectorAll(".condition")].map((row) => {
    const [field, operator, operand] = row.querySelectorAll("select, input");
    const text = operand.disabled ? "" : operand.value.trim();
    return { where: { [field.value]: OPERATORS[operator.value](text) }, label: `${field.value} ${operator.value} ${text}`.trim() };
  });
  const text = $("#words").value.trim() || null;
  const where = conditions.length ? { $and: conditions.map((condition) => condition.where) } : null;
  const label = [...conditions.map((condition) => condition.label), ...(text ? [`words “${text}”`] : [])].join(", ");
  const passCount = label ? (await callApi("entries/count", { json: { where, text } })).count : null;
  if (applicationId !== applicationCount) return;
  const isChanged = label !== activeFilter.label || passCount !== activeFilter.passCount;
  activeFilter = { where, text, label, passCount };
  $("#filter-status").textContent = label ? `${label}. ${passCount ? formatCount(passCount, "entry passes", "entries pass") : "No entry passes"}.` : "none";
  $("#filter-status").className = !label ? "" : passCount ? "review" : "error";
  if (isChanged) filterEvents.dispatchEvent(new Event("change"));
}

$("#add-condition").addEventListener("click", () => runAction(addCondition));
overrideEvent($("#filter form"), "submit", () => runAction(applyFilter));
overrideEvent($("#filter form"), "reset", () => {
  $("#conditions").replaceChildren();
  $("#words").value = "";
  runAction(applyFilter);
});
