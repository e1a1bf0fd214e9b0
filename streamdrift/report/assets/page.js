// Starts the page: links to incidents, narrow tables, and the live report's reloads. It follows charts.js.

const VIEW_STORAGE_KEY = `streamdrift:${location.pathname}${location.search}`;
const PROBE_TIMEOUT_MILLISECONDS = 25_000; // under the reload interval
const loadTime = new Date();

// Opens the <details> that are or enclose the element with this id, draws their charts, and scrolls to it.
async function revealElement(id) {
  const element = document.getElementById(id);
  const notice = document.getElementById("missing-incident");
  if (notice) notice.hidden = Boolean(element) || !id.startsWith("incident-");
  if (!element) return;
  for (let details = element.closest("details"); details; details = details.parentElement.closest("details")) {
    details.open = true;
  }
  await drawVisibleCharts();
  element.scrollIntoView();
}

// Copies each column's header to its cells, where style.css shows it on a narrow screen.
function labelTableCells() {
  for (const table of document.querySelectorAll("table:has(th)")) {
    const [headerRow, ...rows] = table.rows;
    for (const cell of rows.flatMap((row) => [...row.cells])) {
      cell.dataset.label = headerRow.cells[cell.cellIndex].textContent;
    }
    table.classList.add("labeled");
  }
}

// The scroll position is saved relative to an element, because content above it may come and go.
function saveView() {
  const anchors = [...document.querySelectorAll("section[id], details.incident")]
    .filter((element) => element.checkVisibility() && element.getBoundingClientRect().top <= 1)
    .map((element) => ({ id: element.id, top: element.getBoundingClientRect().top }));
  const view = {
    ...chartState,
    // A link to an incident that is not on the page yet is followed again after the reload.
    hash: document.getElementById("missing-incident").hidden ? location.hash : null,
    openIds: [...document.querySelectorAll("details[open][id]")].map((details) => details.id),
    anchors: anchors.slice(-3).reverse(), // the nearest first
    scrollY,
    tableOffsets: [...document.querySelectorAll(".scroll-container")].map((element) => element.scrollTop),
  };
  sessionStorage.setItem(VIEW_STORAGE_KEY, JSON.stringify(view));
}

// Returns the view that this tab last had of this URL, or null.
function loadView() {
  const view = JSON.parse(sessionStorage.getItem(VIEW_STORAGE_KEY));
  return view?.hash === location.hash ? view : null;
}

async function restoreView(view) {
  Object.assign(chartState, { zoomRange: view.zoomRange, controlValues: view.controlValues });
  document.getElementById("reset-zoom").hidden = !view.zoomRange;
  for (const id of view.openIds) document.getElementById(id)?.setAttribute("open", "");
  await drawVisibleCharts();
  document.querySelectorAll(".scroll-container").forEach((element, index) => {
    element.scrollTop = view.tableOffsets[index] ?? 0;
  });
  const anchor = view.anchors.find(({ id }) => document.getElementById(id)?.checkVisibility());
  if (anchor) scrollBy(0, document.getElementById(anchor.id).getBoundingClientRect().top - anchor.top);
  else scrollTo(0, view.scrollY);
}

// Reloads the page if the sidecar responds. Otherwise the page stays, with its age.
async function reloadIfReachable() {
  try {
    const signal = AbortSignal.timeout(PROBE_TIMEOUT_MILLISECONDS);
    const response = await fetch(location.href, { method: "HEAD", signal });
    if (!response.ok) throw new Error(`HTTP status ${response.status}`);
    location.reload();
  } catch {
    const ageMinutes = Math.ceil((Date.now() - loadTime) / 60_000);
    const notice = document.getElementById("connection-error");
    notice.textContent = "The sidecar is unreachable. This is the last known state, from "
      + `${ageMinutes} min ago (${loadTime.toISOString().slice(0, 19).replace("T", " ")} UTC).`;
    notice.hidden = false;
    document.getElementById("live-state").hidden = true;
  }
}

// Tries to reload the page after each `idleSeconds` without user input.
function reloadWhenIdle(idleSeconds) {
  let intervalId;
  const restartTimer = () => {
    clearInterval(intervalId);
    intervalId = setInterval(reloadIfReachable, idleSeconds * 1000);
  };
  for (const eventType of ["pointermove", "keydown", "scroll"]) addEventListener(eventType, restartTimer);
  restartTimer();
}

async function handleClick({ target }) {
  if (target.id === "reset-zoom") {
    zoomTimePlots(null);
  } else if (target.dataset.zoomIncident) {
    await zoomToIncident(target.dataset.zoomIncident);
    document.getElementById("timeline").scrollIntoView();
  } else if (target.href === location.href) {
    revealElement(location.hash.slice(1)); // a link to the current fragment causes no hashchange event
  }
}

labelTableCells();
await loadPlotly();
const savedView = pageData.reloadSeconds ? loadView() : null;
if (savedView) {
  await restoreView(savedView);
} else {
  await drawVisibleCharts();
  await revealElement(location.hash.slice(1));
}
document.addEventListener("toggle", drawVisibleCharts, true);
document.addEventListener("click", handleClick);
addEventListener("hashchange", () => revealElement(location.hash.slice(1)));
if (pageData.reloadSeconds) {
  history.scrollRestoration = "manual";
  addEventListener("pagehide", saveView);
  reloadWhenIdle(pageData.reloadSeconds);
}
document.body.dataset.state = "drawn";
