// Draws each <div data-chart="key"> with Plotly, from the chart spec of that key in the page's JSON.
// A "position" is a coordinate on a time axis: epoch milliseconds, or a row number without timestamps.

const pageData = JSON.parse(document.getElementById("chart-data").textContent);

const MAX_HEAT_MAP_ROWS = 25;
const MAX_TIMELINE_ROWS_PER_KIND = 4;
const MAX_HORIZONTAL_TICK_CHARACTERS = 30; // of all bin labels together; longer ones are rotated
const TIME_CHART_LEFT_MARGIN = 170; // pixels; the same for all time charts, so that their axes align
const NARROW_LEFT_MARGIN = 100; // pixels
const NARROW_CHART_WIDTH = 600; // pixels
const MAX_AXIS_LABEL_LENGTH = 48;
const MAX_NARROW_AXIS_LABEL_LENGTH = 14;

// The reader's choices. page.js saves and restores them around a reload.
const chartState = {
  zoomRange: null, // of all time axes, as axis values; null shows the whole range
  controlValues: {}, // by chart key
};

const BLUE = "#2563a8";
const ORANGE = "#d9730d";
const GRAY = "#8a94a1";
const BLACK = "#1c2430";
const SEVERITY_COLORS = { info: BLUE, warning: "#e8a200", critical: "#c0262d" };
const LINE_STYLES = {
  primary: { color: BLUE, dash: "solid", width: 2 },
  estimate: { color: ORANGE, dash: "dot", width: 1.5 },
  reference: { color: BLACK, dash: "dot", width: 1.5 },
  baseline: { color: GRAY, dash: "dash", width: 1.5 },
  persistence: { color: "#b79ad9", dash: "dash", width: 1.5 },
};

function getCssColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Plotly interprets a subset of HTML in every label, so all text from the data must be escaped.
function escapeHtml(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function isNarrow() {
  return innerWidth < NARROW_CHART_WIDTH;
}

// Returns HTML with lines that fit a tooltip, broken at whitespace where possible.
function wrapText(text) {
  const pattern = isNarrow() ? /.{1,36}(\s|$)|.{1,36}/gu : /.{1,70}(\s|$)|.{1,70}/gu;
  return (text.match(pattern) ?? []).map(escapeHtml).join("<br>");
}

// Elides the middle of a label that is too long for an axis. Long names often differ at their ends.
function shortenLabel(label) {
  const maxLength = isNarrow() ? MAX_NARROW_AXIS_LABEL_LENGTH : MAX_AXIS_LABEL_LENGTH;
  const characters = [...label];
  if (characters.length <= maxLength) return label;
  return `${characters.slice(0, maxLength / 2).join("")}…${characters.slice(1 - maxLength / 2).join("")}`;
}

// Times are passed as UTC strings, because Plotly shows milliseconds in the browser's time zone.
function toAxisValue(position) {
  return pageData.hasTimestamps ? new Date(position).toISOString().slice(0, -1) : position;
}

function buildTimeValues(chart, stepCount) {
  return Array.from({ length: stepCount }, (_, step) => toAxisValue(chart.x0 + step * chart.dx));
}

function buildCategoryTicks(labels) {
  return { tickvals: labels.map((_, index) => index), ticktext: labels.map(escapeHtml) };
}

async function loadPlotly() {
  const base64 = document.getElementById("compressed-plotly").textContent;
  const gzipBytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const sourceStream = new Blob([gzipBytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(sourceStream).text();
  document.head.append(script);
}

// Draws or redraws a plot. `layout` overrides the defaults of all charts.
function drawPlot(element, traces, layout) {
  const axisDefaults = { gridcolor: "#edf0f3", zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const fullLayout = {
    height: 280,
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: getCssColor("text") },
    margin: { l: 50, r: 10, t: 28, b: 30 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layout,
    xaxis: { ...axisDefaults, ...layout.xaxis },
    yaxis: { ...axisDefaults, fixedrange: true, ...layout.yaxis },
  };
  return Plotly.react(element, traces, fullLayout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
}

function getTimeAxisRange() {
  return [...(chartState.zoomRange ?? pageData.axisRange.map(toAxisValue))];
}

// Shows `range` on every time axis, or with null the whole range.
function zoomTimePlots(range) {
  chartState.zoomRange = range;
  document.getElementById("reset-zoom").hidden = !range;
  const elements = [...document.querySelectorAll("[data-time-axis]")];
  return Promise.all(elements.map((element) => Plotly.relayout(element, { "xaxis.range": getTimeAxisRange() })));
}

// Zooms to an incident, with half of its duration on each side.
function zoomToIncident(incidentId) {
  const { onset, end } = pageData.charts.timeline.incidents.find((incident) => incident.id === incidentId);
  const padding = Math.max((end - onset) / 2, (pageData.axisRange[1] - pageData.axisRange[0]) / 40);
  return zoomTimePlots([onset - padding, end + padding].map(toAxisValue));
}

function linkTimeAxis(element) {
  if ("timeAxis" in element.dataset) return;
  element.dataset.timeAxis = "";
  // A drag reports each end under its own key, which the updates of zoomTimePlots do not.
  element.on("plotly_relayout", (update) => {
    if ("xaxis.range[0]" in update || "xaxis.range[1]" in update) zoomTimePlots([...element.layout.xaxis.range]);
  });
  element.on("plotly_doubleclick", () => zoomTimePlots(null));
}

// Draws a plot on the page's common time axis, with the reference period shaded.
async function drawTimePlot(element, traces, layout) {
  const shapes = [];
  if (pageData.referenceRange) {
    const [x0, x1] = pageData.referenceRange.map(toAxisValue);
    shapes.push({
      type: "rect", yref: "paper", y0: 0, y1: 1, x0, x1, layer: "below",
      fillcolor: "#e9edf2", line: { width: 0 }, name: "reference period", showlegend: true,
    });
  }
  await drawPlot(element, traces, {
    margin: { l: isNarrow() ? NARROW_LEFT_MARGIN : TIME_CHART_LEFT_MARGIN, r: 10, t: 28, b: 30 },
    xaxis: {
      type: pageData.hasTimestamps ? "date" : "linear",
      range: getTimeAxisRange(),
      title: { text: pageData.hasTimestamps ? "" : "row" },
    },
    shapes,
    ...layout,
  });
  linkTimeAxis(element);
}

// Inserts `control` above the chart, and calls `draw` with its value, now and after every change.
function drawWithControl(element, control, draw) {
  const key = element.dataset.chart;
  const savedValue = chartState.controlValues[key];
  const isValid = !control.options || [...control.options].some((option) => option.value === savedValue);
  if (savedValue !== undefined && isValid) control.value = savedValue;
  control.addEventListener("input", () => {
    chartState.controlValues[key] = control.value;
    draw(control.value);
  });
  element.before(control);
  return draw(control.value);
}

// Draws the view that is selected in a drop-down list. A single unlabeled view needs no list.
function drawSelectedView(element, views, drawView) {
  if (views.length === 1 && !views[0].label) return drawView(views[0]);
  const select = Object.assign(document.createElement("select"), { ariaLabel: "What the chart shows" });
  // The value is the label and not the index, because the order of the views changes between reloads.
  select.append(...views.map((view) => new Option(view.label, view.label)));
  return drawWithControl(element, select, () => drawView(views[select.selectedIndex]));
}

// Selects the view with `label` in the chart of `key`, if it has one.
function selectView(key, label) {
  const select = document.querySelector(`select:has(+ [data-chart=${key}])`);
  if (![...(select?.options ?? [])].some((option) => option.value === label)) return;
  select.value = label;
  select.dispatchEvent(new Event("input"));
}

// Returns a trace with one polygon for each run of consecutive steps that have a confidence interval.
function buildConfidenceBand(x, line, color) {
  const vertices = [];
  let runSteps = [];
  // The index past the end has no interval, which closes the last run.
  for (let step = 0; step <= x.length; step++) {
    if (line.low[step] != null && line.high[step] != null) {
      runSteps.push(step);
    } else if (runSteps.length) {
      const lowerEdge = runSteps.map((index) => [x[index], line.low[index]]);
      const upperEdge = runSteps.map((index) => [x[index], line.high[index]]).reverse();
      vertices.push(...lowerEdge, ...upperEdge, [null, null]);
      runSteps = [];
    }
  }
  const translucentColor = `${color}22`;
  return {
    x: vertices.map((vertex) => vertex[0]), y: vertices.map((vertex) => vertex[1]),
    mode: "lines", fill: "toself", fillcolor: translucentColor, line: { width: 1, color: translucentColor },
    hoverinfo: "skip", showlegend: false, legendgroup: line.name,
  };
}

// Assigns each incident to the first free row of its kind. If all are occupied, the last takes it.
function assignTimelineRows(incidents) {
  const rowLabels = [];
  const rowsByIncident = new Map();
  for (const kind of [...new Set(incidents.map((incident) => incident.kind))].sort()) {
    const rowEnds = [];
    const incidentsOfKind = incidents.filter((incident) => incident.kind === kind);
    for (const incident of incidentsOfKind.sort((a, b) => a.onset - b.onset)) {
      const freeRow = rowEnds.findIndex((end) => end < incident.onset);
      const row = freeRow >= 0 ? freeRow : Math.min(rowEnds.length, MAX_TIMELINE_ROWS_PER_KIND - 1);
      rowEnds[row] = Math.max(incident.end, rowEnds[row] ?? incident.end);
      rowsByIncident.set(incident, rowLabels.length + row);
    }
    rowLabels.push(...rowEnds.map((_, row) => (row ? "" : kind)));
  }
  return { rowLabels, rowsByIncident };
}

async function drawTimeline(element, chart) {
  const { rowLabels, rowsByIncident } = assignTimelineRows(chart.incidents);
  if (chart.signals.length) rowLabels.push("retrain signal");
  const getRow = (incident) => rowsByIncident.get(incident);
  const traces = Object.entries(SEVERITY_COLORS).flatMap(([severity, color]) => {
    const incidents = chart.incidents.filter((incident) => incident.severity === severity);
    const bars = {
      name: severity, legendgroup: severity, mode: "lines", showlegend: false, hoverinfo: "skip",
      line: { width: 12, color: `${color}55` },
      x: incidents.flatMap((incident) => [toAxisValue(incident.onset), toAxisValue(incident.end), null]),
      y: incidents.flatMap((incident) => [getRow(incident), getRow(incident), null]),
    };
    const openedMarkers = {
      name: severity, legendgroup: severity, mode: "markers", hoverinfo: "x+text",
      marker: { size: 11, color },
      x: incidents.map((incident) => toAxisValue(incident.opened)),
      y: incidents.map(getRow),
      hovertext: incidents.map((incident) => wrapText(incident.summary || incident.kind)),
      customdata: incidents.map((incident) => incident.id),
    };
    return [bars, openedMarkers];
  });
  traces.push({
    name: "retrain signal", mode: "markers", hoverinfo: "x+text",
    marker: { size: 13, symbol: "diamond", color: getCssColor("retrain") },
    x: chart.signals.map((signal) => toAxisValue(signal.position)),
    y: chart.signals.map(() => rowLabels.length - 1),
    hovertext: chart.signals.map((signal) => escapeHtml(signal.strategy)),
  });
  const yaxis = { ...buildCategoryTicks(rowLabels), range: [rowLabels.length - 0.4, -0.6] };
  await drawTimePlot(element, traces, { height: (isNarrow() ? 130 : 80) + 22 * rowLabels.length, yaxis, showlegend: true });
  element.on("plotly_click", ({ points }) => {
    if (points[0].customdata) revealElement(`incident-${points[0].customdata}`);
  });
}

function drawHeatMap(element, chart) {
  const findRows = (query) => chart.rows.filter((row) => row.name.toLowerCase().includes(query.trim().toLowerCase()));
  const drawMatchingRows = (query) => {
    const rows = findRows(query).slice(0, MAX_HEAT_MAP_ROWS);
    const trace = {
      type: "heatmap", ygap: 1, zmin: 0, zmax: 4, hoverongaps: false,
      x: buildTimeValues(chart, chart.rows[0].z.length),
      z: rows.map((row) => row.z),
      text: rows.map((row) => row.z.map(() => wrapText(row.name))),
      hovertemplate: "%{text}<br>%{x}<br>drift score %{z}<extra></extra>",
      // The color changes abruptly at a quarter of zmax, which is the alarm threshold.
      colorscale: [[0, "#e3eefa"], [0.2499, "#b9d2ec"], [0.25, "#f7c873"], [0.55, "#e0692c"], [1, "#8f1620"]],
      colorbar: {
        orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", ypad: 8,
        thickness: 8, len: isNarrow() ? 1 : 0.35, outlinewidth: 0,
        tickvals: [0, 1, 2, 3], ticktext: ["0", "threshold", "2", "3"], ticklabelposition: "outside",
      },
    };
    const yaxis = {
      ...buildCategoryTicks(rows.map((row) => shortenLabel(row.name))),
      range: [Math.max(rows.length, 1) - 0.5, -0.5],
      showgrid: false,
    };
    return drawTimePlot(element, rows.length ? [trace] : [], {
      height: 100 + 20 * rows.length, yaxis, showlegend: !isNarrow(),
    });
  };
  if (chart.rows.length <= MAX_HEAT_MAP_ROWS) return drawMatchingRows("");
  const placeholder = `Find among ${chart.rows.length} features`;
  const searchBox = document.createElement("input");
  Object.assign(searchBox, { type: "search", placeholder, ariaLabel: placeholder });
  searchBox.addEventListener("input", () => selectView("medians", findRows(searchBox.value)[0]?.name));
  return drawWithControl(element, searchBox, drawMatchingRows);
}

function buildLineTraces(chart, line) {
  const style = LINE_STYLES[line.style];
  const x = buildTimeValues(chart, line.y.length);
  const isProvisional = (step) => line.isProvisional?.[step];
  // A point without neighbors has no line segment, so it needs a marker to be visible.
  const isIsolated = (step) => line.y[step - 1] == null && line.y[step + 1] == null;
  const trace = {
    x, y: line.y, name: escapeHtml(line.name), legendgroup: line.name, mode: "lines+markers",
    line: { ...style },
    marker: {
      opacity: 1,
      size: line.y.map((_, step) => (isProvisional(step) || isIsolated(step) ? 7 : 0)),
      symbol: line.y.map((_, step) => (isProvisional(step) ? "circle-open" : "circle")),
    },
  };
  return line.low ? [buildConfidenceBand(x, line, style.color), trace] : [trace];
}

function drawLines(element, chart) {
  return drawSelectedView(element, chart.views, (view) => {
    const traces = view.lines.flatMap((line) => buildLineTraces(chart, line));
    return drawTimePlot(element, traces, {
      // A narrow legend takes one row per line.
      height: (chart.height ?? 220) + (isNarrow() ? 20 * (view.lines.length + 1) : 0), showlegend: true,
      hovermode: "x unified", hoverlabel: { namelength: -1 },
      yaxis: {
        rangemode: chart.includeZero ? "tozero" : "normal",
        tickformat: chart.isPercentage ? ".1~%" : "",
      },
    });
  });
}

function drawDistribution(element, chart) {
  const buildBars = (proportions, name, color) => ({
    type: "bar", name, y: proportions, marker: { color },
    text: chart.bins.map(escapeHtml), textposition: "none",
    hovertemplate: "%{text}: %{y:.1%}<extra></extra>",
  });
  const traces = [
    buildBars(chart.before, "reference", "#aab3bf"),
    buildBars(chart.after, "since the onset", ORANGE),
  ];
  const xaxis = { ...buildCategoryTicks(chart.bins), fixedrange: true, ticklabeloverflow: "allow" };
  if (chart.bins.join("").length > MAX_HORIZONTAL_TICK_CHARACTERS) xaxis.tickangle = -50;
  return drawPlot(element, traces, { xaxis, yaxis: { tickformat: ".0%" } });
}

function drawCalibration(element, chart) {
  const traces = chart.curves.map((curve) => ({
    x: curve.predicted, y: curve.observed, name: escapeHtml(curve.name), mode: "lines+markers",
    line: { color: curve.isRecent ? ORANGE : GRAY }, customdata: curve.eventCounts,
    hovertemplate: "predicted %{x:.1%}, observed %{y:.1%}, of %{customdata:,}<extra></extra>",
  }));
  const maxRate = Math.max(...chart.curves.flatMap((curve) => [...curve.predicted, ...curve.observed]));
  traces.push({
    x: [0, maxRate], y: [0, maxRate], name: "perfect", mode: "lines",
    line: { color: BLACK, dash: "dot", width: 1 },
  });
  const buildPercentAxis = (text) => ({ title: { text }, tickformat: ".0%" });
  const layout = { height: 340, xaxis: buildPercentAxis("predicted"), yaxis: buildPercentAxis("observed") };
  return drawPlot(element, traces, layout);
}

// A forest plot: one row per estimate, with its confidence interval.
function drawIntervals(element, chart) {
  const traces = chart.rows.map((row, index) => {
    const color = row.isHighlighted ? BLUE : GRAY;
    return {
      x: [row.value], y: [index], mode: "markers", cliponaxis: false, hoverinfo: "x",
      marker: { size: 9, color },
      error_x: { array: [row.high - row.value], arrayminus: [row.value - row.low], width: 0, color },
    };
  });
  return drawPlot(element, traces, {
    height: 70 + 22 * chart.rows.length, showlegend: false, margin: { l: 10, r: 10, t: 6, b: 30 },
    xaxis: { title: { text: chart.title }, rangemode: "tozero" },
    yaxis: { ...buildCategoryTicks(chart.rows.map((row) => row.name)), range: [chart.rows.length - 0.5, -0.5] },
  });
}

const RENDERERS_BY_KIND = {
  timeline: drawTimeline,
  heatMap: drawHeatMap,
  lines: drawLines,
  distribution: drawDistribution,
  calibration: drawCalibration,
  intervals: drawIntervals,
};

async function drawChartOnce(element) {
  if (element.dataset.state) return;
  element.dataset.state = "drawing";
  const chart = pageData.charts[element.dataset.chart];
  await RENDERERS_BY_KIND[chart.kind](element, chart);
  element.dataset.state = "drawn";
}

// Charts in collapsed incidents are drawn lazily, because there can be hundreds.
function drawVisibleCharts() {
  const elements = [...document.querySelectorAll("[data-chart]")];
  return Promise.all(elements.filter((element) => !element.closest("details:not([open])")).map(drawChartOnce));
}
