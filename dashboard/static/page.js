// The server renders every page. This script submits filters, refreshes live pages, and drives the threshold slider.

const REFRESH_INTERVAL_SECONDS = 3;
const getElement = (id) => document.getElementById(id);

// The cookie now holds the token, so keep it out of the address bar and of copied links.
const url = new URL(location);
if (url.searchParams.has("token")) {
  url.searchParams.delete("token");
  history.replaceState(null, "", url);
}

document.addEventListener("change", (event) => event.target.closest("form.filters")?.requestSubmit());

// Hovering over or focusing a row or a phrase shows only its boxes.
for (const type of ["pointerover", "focusin"]) {
  document.addEventListener(type, (event) => {
    const boxIndices = event.target.closest?.("[data-boxes]")?.dataset.boxes.split(" ");
    for (const box of document.querySelectorAll(".sample .box")) {
      box.classList.toggle("highlighted", Boolean(boxIndices?.includes(box.dataset.index)));
    }
  });
}

async function refreshPage() {
  const main = document.querySelector("main[data-live]");
  if (!main || getElement("verify")) return; // a refresh would replace the crops that are being checked
  if (!document.hidden && !document.activeElement.closest("form, #threshold-editor")) {
    try {
      const response = await fetch(location.href);
      if (response.status === 403) throw new Error("The dashboard was restarted with a new token");
      const html = await response.text();
      main.replaceWith(new DOMParser().parseFromString(html, "text/html").querySelector("main") ?? main);
      setUpThresholdEditor();
      document.body.classList.remove("offline");
    } catch {
      document.body.classList.add("offline");
    }
  }
  setTimeout(refreshPage, 1000 * REFRESH_INTERVAL_SECONDS);
}

function setUpThresholdEditor() {
  const [editor, slider] = [getElement("threshold-editor"), getElement("slider")];
  if (!editor) return;
  const points = JSON.parse(editor.dataset.points);
  const percentFormat = { style: "percent" };
  const formats = {
    threshold: { minimumFractionDigits: 2 },
    box_count: { maximumFractionDigits: 0 },
    boxes_per_image: { minimumFractionDigits: 1, maximumFractionDigits: 1 },
    precision: percentFormat,
    recall: percentFormat,
  };

  function showSelectedThreshold() {
    const pointIndex = Math.round((slider.value - slider.min) / slider.step);
    for (const [name, format] of Object.entries(formats)) {
      getElement(name).textContent = points[pointIndex][name]?.toLocaleString("en", format) ?? "–";
    }
    const markerX = (100 * pointIndex) / (points.length - 1);
    for (const attribute of ["x1", "x2"]) getElement("marker").setAttribute(attribute, markerX);
    for (const box of document.querySelectorAll("#preview .box:not(.ground-truth)")) {
      box.hidden = Number(box.dataset.maxThreshold) < points[pointIndex].threshold;
    }
  }

  async function saveThreshold(threshold) {
    const { stage, csrfToken } = editor.dataset;
    const request = { method: "POST", headers: { "X-Token": csrfToken }, body: JSON.stringify({ stage, threshold }) };
    const { error } = await fetch("/threshold", request)
      .then((response) => response.json())
      .catch(() => ({ error: "Not saved: the dashboard has stopped" }));
    if (error) getElement("save-error").textContent = error;
    else location.assign(`/thresholds?stage=${stage}&saved=1`);
  }

  slider.addEventListener("input", showSelectedThreshold);
  getElement("save").addEventListener("click", () => saveThreshold(Number(slider.value)));
  getElement("calibrate")?.addEventListener("click", () => saveThreshold(null));
  getElement("best")?.addEventListener("click", (event) => {
    slider.value = event.target.dataset.threshold;
    showSelectedThreshold();
  });
  showSelectedThreshold();
}

setUpThresholdEditor();
setTimeout(refreshPage, 1000 * REFRESH_INTERVAL_SECONDS);
