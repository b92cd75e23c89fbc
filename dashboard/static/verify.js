// The Verify page. Each action is saved at once, in order, and can be undone after later pages have loaded.

const MAX_UNDO_COUNT = 200;
const root = document.getElementById("verify");
const [photoDialog, classDialog, errorText] = ["photo", "class-picker", "save-error"].map((id) => document.getElementById(id));
const tiles = [...root.querySelectorAll("[data-box]")];
const classNames = [...classDialog.querySelectorAll("option")].map((option) => option.value);
// By a tile's `data-box`: the true class, or null if it was rejected. An undecided box has no entry.
const labels = new Map();
// Each entry lists the [box, previous label] pairs of one action. The key changes whenever the dashboard restarts.
const undoKey = `undo-${root.dataset.csrfToken}`;
const undoStack = JSON.parse(sessionStorage.getItem(undoKey) ?? "[]");
let [currentTile, queue, pendingCount] = [tiles[0], Promise.resolve(), 0];

function enqueueTask(task) {
  pendingCount += 1;
  queue = queue
    .then(task)
    .catch((error) => (errorText.textContent = `Not saved: ${error.message}`))
    .finally(() => {
      pendingCount -= 1;
      sessionStorage.setItem(undoKey, JSON.stringify(undoStack.slice(-MAX_UNDO_COUNT)));
    });
}

/** Store [box, label] pairs, and only then show them. A pair without a label withdraws the box's verdict. */
async function saveLabels(pairs) {
  const verdicts = pairs.map(([box, label]) => ({ ...JSON.parse(box), label: label ?? null, withdrawn: label === undefined }));
  const request = { method: "POST", headers: { "X-Token": root.dataset.csrfToken }, body: JSON.stringify(verdicts) };
  const { error } = await fetch("/verdicts", request)
    .then((response) => response.json())
    .catch(() => ({ error: "the dashboard has stopped" }));
  if (error) throw new Error(error);
  for (const [box, label] of pairs) label === undefined ? labels.delete(box) : labels.set(box, label);
  for (const tile of tiles) {
    const label = labels.get(tile.dataset.box);
    const isAccepted = label === JSON.parse(tile.dataset.box).name;
    tile.dataset.verdict = label === undefined ? "" : label === null ? "rejected" : isAccepted ? "accepted" : "reassigned";
    tile.querySelector(".verdict").textContent = tile.dataset.verdict === "reassigned" ? label : tile.dataset.verdict;
  }
}

/** Give `label` to the tiles that `getTiles` returns once the earlier actions are saved. */
function decideTiles(getTiles, label) {
  errorText.textContent = "";
  enqueueTask(async () => {
    const boxes = getTiles().map((tile) => tile.dataset.box);
    const previousPairs = boxes.map((box) => (labels.has(box) ? [box, labels.get(box)] : [box]));
    if (!boxes.length) return;
    await saveLabels(boxes.map((box) => [box, label]));
    undoStack.push(previousPairs);
  });
}

function decideCurrent(label) {
  const tile = currentTile;
  if (!tile) return;
  decideTiles(() => [tile], label);
  moveFocus(1);
}

function moveFocus(offset) {
  photoDialog.close();
  currentTile = tiles[tiles.indexOf(currentTile) + offset] ?? currentTile;
  currentTile?.focus();
}

const decideRest = (label) => decideTiles(() => tiles.filter((tile) => !labels.has(tile.dataset.box)), label);
const getColumnCount = () => tiles.filter((tile) => tile.offsetTop === tiles[0].offsetTop).length;
const shownName = tiles.length ? JSON.parse(tiles[0].dataset.box).name : null;
const reloadPage = () => setTimeout(() => location.reload()); // after the queue has stored the undo stack

const actions = {
  accept: () => decideCurrent(shownName),
  reject: () => decideCurrent(null),
  reassign: () => currentTile && classDialog.showModal(),
  "accept-rest": () => decideRest(shownName),
  "reject-rest": () => decideRest(null),
  undo: () =>
    enqueueTask(async () => {
      if (!undoStack.length) return;
      await saveLabels(undoStack.at(-1));
      const [[box]] = undoStack.pop();
      const tile = tiles.find((tile) => tile.dataset.box === box);
      tile ? tile.focus() : reloadPage();
    }),
  // After a failed save the page stays, so that its verdicts can be repeated.
  next: () => enqueueTask(() => errorText.textContent || reloadPage()),
  photo: () => {
    if (photoDialog.open || !currentTile) return photoDialog.close();
    photoDialog.replaceChildren(currentTile.querySelector("template").content.cloneNode(true));
    photoDialog.showModal();
  },
};
const actionByKey = {
  a: actions.accept,
  r: actions.reject,
  c: actions.reassign,
  "Shift+a": actions["accept-rest"],
  "Shift+r": actions["reject-rest"],
  u: actions.undo,
  enter: actions.next,
  " ": actions.photo,
  arrowleft: () => moveFocus(-1),
  arrowright: () => moveFocus(1),
  arrowup: () => moveFocus(-getColumnCount()),
  arrowdown: () => moveFocus(getColumnCount()),
  ...Object.fromEntries(classNames.slice(0, 9).map((name, index) => [index + 1, () => decideCurrent(name)])),
};

document.addEventListener("keydown", (event) => {
  // Caps Lock changes `key` but not `shiftKey`, so it never turns one verdict into a page of them.
  const key = event.key.toLowerCase();
  const action = actionByKey[event.shiftKey && /^[a-z]$/.test(key) ? `Shift+${key}` : key];
  const isNative = event.target.closest(["enter", " "].includes(key) ? "a, button, input, select" : "input, select");
  if (!action || isNative || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
});
root.addEventListener("focusin", (event) => (currentTile = event.target.closest("[data-box]") ?? currentTile));
root.addEventListener("click", (event) => {
  currentTile = event.target.closest("[data-box]") ?? currentTile;
  const action = actions[event.target.closest("[data-action]")?.dataset.action];
  if (!action) return;
  currentTile?.focus();
  action();
});
document.getElementById("reassign-rest").addEventListener("change", ({ target }) => {
  decideRest(target.value);
  target.value = "";
  currentTile?.focus();
});
classDialog.querySelector("form").addEventListener("submit", ({ target }) => {
  const { value } = target.querySelector("input");
  target.reset();
  classDialog.close();
  decideCurrent(value);
});
photoDialog.addEventListener("click", () => photoDialog.close());
addEventListener("beforeunload", (event) => pendingCount && event.preventDefault());
currentTile?.focus({ preventScroll: true });
