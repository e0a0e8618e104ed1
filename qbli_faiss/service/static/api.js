// Requests, the token, and failures with their retries. URLs are relative, to support a path prefix.
import { $, overrideEvent } from "./dom.js";

const MAX_BUSY_RETRIES = 3;
const UNREACHABLE_MESSAGE = "The service cannot be reached. Check that it is running and that you are connected.";
const STATUS_MESSAGES = {
  408: "The upload was too slow.",
  413: "The upload is larger than this service accepts.",
  500: "The service failed. Its log has the cause.",
  502: UNREACHABLE_MESSAGE,
  503: "The service is busy, or its collection is unavailable.",
  504: "The service did not answer in time.",
};

export class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

const isValidToken = (token) => /^[ -~]+$/.test(token);
let token = sessionStorage.getItem("token") ?? "";
if (!isValidToken(token)) token = "";

// An unpaired surrogate stands for a byte of a file name that is not UTF-8.
export const encodeId = (id) =>
  Array.from(id, (character) => (character.isWellFormed() ? encodeURIComponent(character) : `%${character.charCodeAt(0).toString(16).slice(2)}`)).join("");

// `json` or `form` makes it a POST. `read` consumes the response, so that a broken connection has one message.
export async function callApi(url, { json, form, signal, read = (response) => response.json() } = {}) {
  const options = { signal, headers: token ? { Authorization: `Bearer ${token}` } : {} };
  if (json) Object.assign(options, { method: "POST", body: JSON.stringify(json) }).headers["Content-Type"] = "application/json";
  if (form) {
    Object.assign(options, { method: "POST", body: new FormData() });
    for (const [name, value] of Object.entries(form)) options.body.set(name, value);
  }
  try {
    for (let attempt = 0; ; attempt++) {
      const response = await fetch(url, options);
      if (response.ok) return await read(response);
      if (response.status !== 503 || attempt === MAX_BUSY_RETRIES) throw await parseError(response);
      await new Promise((resolve) => setTimeout(resolve, 1000 * Math.min(5, Number(response.headers.get("Retry-After")) || 1)));
    }
  } catch (error) {
    throw error instanceof ApiError || signal?.aborted ? error : new ApiError(UNREACHABLE_MESSAGE);
  }
}

export const fetchBlob = (url, options) => callApi(url, { ...options, read: (response) => response.blob() });
export const fetchPreview = (id, side, signal) => fetchBlob(`previews/${encodeId(id)}?side=${side}`, { signal });
export const toJsonFile = (value) => new Blob([JSON.stringify(value)]);

async function parseError(response) {
  if (response.status === 401) return new ApiError(token ? "That token was not accepted." : "Enter the token first.", 401);
  const { error } = await response.json().catch(() => ({}));
  return new ApiError(STATUS_MESSAGES[response.status] ?? error ?? `The service answered with status ${response.status}.`, response.status);
}

const pendingRetries = new Set();

function showError(message) {
  $("#error p").textContent = message;
  $("#error").hidden = false;
}

// "Try again", or a new token, calls the `retry` of every failure so far.
export function reportFailure(error, retry) {
  if (error.name === "AbortError") return;
  pendingRetries.add(retry);
  showError(error.message);
  $("#error").scrollIntoView({ block: "nearest" });
  $("#error button").hidden = error.status === 401;
  if (error.status === 401) {
    $("#unlock").hidden = false;
    $("#token").focus();
  }
}

export function dismissFailure(retry) {
  if (pendingRetries.delete(retry) && !pendingRetries.size) $("#error").hidden = true;
}

export async function runAction(action) {
  action.retry ??= () => runAction(action);
  dismissFailure(action.retry);
  try {
    await action();
  } catch (error) {
    reportFailure(error, action.retry);
  }
}

function retryFailures() {
  const retries = [...pendingRetries];
  pendingRetries.clear();
  $("#error").hidden = $("#unlock").hidden = true;
  for (const retry of retries) retry();
}

$("#error button").addEventListener("click", retryFailures);
overrideEvent($("#unlock"), "submit", () => {
  const value = $("#token").value.trim();
  if (!isValidToken(value)) {
    const character = value.match(/[^ -~]/u)?.[0];
    return showError(character ? `A token cannot contain “${character}”. Pasting may have changed a character: enter it again.` : "Enter the token first.");
  }
  sessionStorage.setItem("token", (token = value));
  retryFailures();
});
