"use strict";
// Names of classes, files and jobs enter the page as text nodes only.
const $ = (id) => document.getElementById(id);
let models = [];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

function tell(text, isError = false) {
  Object.assign($("message"), { textContent: text, className: isError ? "error" : "" });
}

async function call(path, options = {}) {
  const token = $("token").value.trim();
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.status === 401) $("token-field").hidden = false;
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
  return response.json();
}

function showModel() {
  const model = models.find(({ name }) => name === $("model").value);
  for (const [id, kind] of [["after-field", "change"], ["classes-field", "cafe"]]) {
    $(id).hidden = $(id).querySelector("input").disabled = model?.kind !== kind;
  }
  $("about").textContent = model?.classes.join(", ") ?? "";
}

async function loadModels() {
  try {
    ({ models } = await call("v1/models"));
    $("model").replaceChildren(...models.map(({ name, kind }) => new Option(`${name} (${kind})`, name)));
    tell("");
  } catch (error) {
    tell(error.message, true);
  }
  showModel();
}

function showResult(result, name) {
  $("scene").src = `data:image/png;base64,${result.scene}`;
  $("overlay").src = `data:image/png;base64,${result.overlay}`;
  const total = result.classes.reduce((sum, { pixels }) => sum + pixels, 0) || 1;
  $("legend").replaceChildren(...result.classes.map(({ name, colour, pixels, hectares }) => {
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = colour;
    const area = hectares === null ? `${pixels.toLocaleString()} px` : `${hectares.toLocaleString([], { maximumFractionDigits: 2 })} ha`;
    return row(swatch, name, area, `${(100 * pixels / total).toFixed(1)}%`);
  }));
  URL.revokeObjectURL($("download").href);
  const cog = new Blob([Uint8Array.from(atob(result.cog), (byte) => byte.charCodeAt(0))], { type: "image/tiff" });
  Object.assign($("download"), { href: URL.createObjectURL(cog), download: `${name.replace(/\.[^.]*$/, "")}-map.tif` });
  $("result").hidden = false;
}

async function mapImage(event) {
  event.preventDefault();
  const body = new FormData($("form"));
  for (const [key, value] of [...body]) if (value === "") body.delete(key);
  body.set("format", "json");
  $("map").disabled = $("result").hidden = true;
  tell("Mapping. A model that was idle takes some seconds to wake.");
  try {
    const result = await call(`v1/models/${$("model").value}/map`, { method: "POST", body });
    showResult(result, body.get("image").name);
    tell(result.notes.join(" "));
  } catch (error) {
    tell(error.message, true);
  }
  $("map").disabled = false;
}

function jobRow(job) {
  const bar = element("progress", { max: job.total || 1, value: job.done + job.failed });
  const errors = [job.error, ...Object.values(job.errors)].filter(Boolean).map((text) => element("div", { className: "error" }, text));
  const [label, method, path] = ["queued", "running"].includes(job.status) ? ["Cancel", "DELETE", ""] : ["Retry", "POST", "/retry"];
  const onclick = () => call(`v1/jobs/${job.id}${path}`, { method }).then(loadJobs, (error) => tell(error.message, true));
  return row(job.id.slice(0, 8), job.model, job.output, job.status, element("span", {}, bar, ` ${job.done} of ${job.total ?? "?"}`),
    element("div", {}, ...errors), job.status === "done" ? "" : element("button", { onclick }, label));
}

async function loadJobs() {
  if (!models.length) return;
  const { jobs } = await call("v1/jobs");
  $("jobs").replaceChildren(...(jobs.length ? jobs.map(jobRow) : [row("None yet")]));
}

for (const zone of document.querySelectorAll(".drop")) {
  zone.ondragover = (event) => { event.preventDefault(); zone.classList.add("over"); };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    zone.querySelector("input").files = event.dataTransfer.files;
  };
}
$("opacity").oninput = () => { $("overlay").style.opacity = $("opacity").value; };
$("opacity").oninput();
$("form").onsubmit = mapImage;
$("model").onchange = showModel;
$("token").onchange = () => loadModels().then(loadJobs);
loadModels().then(loadJobs);
setInterval(loadJobs, 2000);
