"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const options = [...document.querySelectorAll(".answer")].map((answer) => [...answer.children]);
const TOP_COUNTS = [1, 3, 10];
const picked = { answer: 0, step: 0 };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const ranked = (values) => [...values.keys()].sort((a, b) => values[b] - values[a]);
const shareOf = (values, indices) => sum(indices.map((index) => values[index])) / (sum(values) || 1);
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +$/, (run) => "␣".repeat(run.length));

// Contrast turns on ratios, so small shares keep a significant digit.
function percent(share) {
  if (share === 0 || share >= 0.001) return `${(100 * share).toFixed(1)}%`;
  return share < 0.00001 ? "<.001%" : `${(100 * share).toPrecision(1)}%`;
}

function unpack({ peaks, levels }) {
  const bytes = new DataView(Uint8Array.from(atob(levels), (letter) => letter.charCodeAt(0)).buffer);
  const width = bytes.byteLength / 2 / peaks.length;
  return (row) =>
    Array.from({ length: width }, (_, at) => (bytes.getUint16(2 * (row * width + at), true) / 0xffff) * peaks[row]);
}
const decoderMaps = data.answers.map((answer) => unpack(answer.attention));

function colour(level, opaque) {
  const [red, green, blue, alpha] = data.palette[Math.round(255 * level)];
  return `rgba(${red}, ${green}, ${blue}, ${opaque ? 1 : alpha / 255})`;
}

function paintMap(canvas, values) {
  const context = canvas.getContext("2d");
  const cell = canvas.width / data.columns;
  const corner = (index) => [(index % data.columns) * cell, Math.floor(index / data.columns) * cell];
  const peak = Math.max(...values) || 1;
  context.drawImage(byId("picture"), 0, 0, canvas.width, canvas.height);
  if (byId("heat").checked) {
    // In grey, so that the picture's own colours cannot pass for attention.
    Object.assign(context, { globalCompositeOperation: "saturation", fillStyle: "#000" });
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.globalCompositeOperation = "source-over";
    values.forEach((value, index) => {
      context.fillStyle = colour(value / peak);
      context.fillRect(...corner(index), cell, cell);
    });
  }
  context.font = "bold 22px system-ui, sans-serif";
  context.textBaseline = "top";
  data.outliers.forEach((index, rank) => {
    const [x, y] = corner(index);
    Object.assign(context, { lineWidth: 3, strokeStyle: data.outlierColour, fillStyle: data.outlierColour });
    context.strokeRect(x + 1.5, y + 1.5, cell - 3, cell - 3);
    Object.assign(context, { lineWidth: 4, strokeStyle: "#000", lineJoin: "round" });
    // A small cell has its rank beside it, where the digits do not hide its colour.
    const { width } = context.measureText(rank + 1);
    const beside = x + cell + width + 3 > canvas.width ? x - width - 3 : x + cell + 3;
    const place = cell > 60 ? [x + 9, y + 10] : [beside, y + 4];
    context.strokeText(rank + 1, ...place);
    context.fillText(rank + 1, ...place);
  });
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const along = (share, count) => Math.min(count - 1, Math.max(0, Math.floor(share * count)));
    const row = along(offsetY / canvas.clientHeight, values.length / data.columns);
    const index = row * data.columns + along(offsetX / canvas.clientWidth, data.columns);
    canvas.title = `token ${index}: ${percent(shareOf(values, [index]))}`;
  };
}

// For a decoder whose image tokens are not patches.
function paintBars(canvas, values) {
  const context = canvas.getContext("2d");
  const [width, peak] = [canvas.width / values.length, Math.max(...values) || 1];
  context.fillStyle = "#e9ecf1";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.fillStyle = "#2059d0";
  values.forEach((value, index) => {
    context.fillRect(index * width + 2, canvas.height, width - 4, (-0.95 * canvas.height * value) / peak);
  });
}

// Text goes in through textContent alone, so markup in a token stays text. A number is shown as a share.
function fillTable(table, headings, rows) {
  const heading = (text) => Object.assign(document.createElement("th"), { textContent: text, scope: "col" });
  table.tHead.replaceChildren();
  table.tHead.insertRow().append(...headings.map(heading));
  table.tBodies[0].replaceChildren();
  for (const { cells, className = "" } of rows) {
    const row = Object.assign(table.tBodies[0].insertRow(), { className });
    for (const value of cells) {
      const cell = row.insertCell();
      cell.textContent = typeof value === "number" ? percent(value) : value;
      if (typeof value === "number") {
        cell.className = "share";
        cell.style.setProperty("--share", `${100 * value}%`);
      }
    }
  }
}

function showCandidates(answer, step) {
  const candidates = answer.candidates[step];
  const branches = ["full", "negative"].filter((name) => name in candidates[0]);
  const rows = candidates.map((each) => ({
    cells: [visible(each.text), ...branches.map((name) => each[name]), each.cut ? "cut" : each.final],
    className: each.chosen ? "chosen" : each.cut ? "cut" : "",
  }));
  fillTable(byId("candidates"), ["token", ...branches, "final"], rows);
  const cutoff = answer.cutoff[step] ? `Cutoff: ${percent(answer.cutoff[step])} in the full branch.` : "No cutoff.";
  byId("cutoff").textContent = `${answer.title}, token ${step + 1} of ${answer.tokens.length}. ${cutoff}`;
  document.querySelectorAll("[data-negative]").forEach((term) => (term.hidden = !branches.includes("negative")));
  const [favourite, chosen] = [candidates[0], candidates.find((each) => each.chosen)];
  const named = (candidate) => visible(candidate.text).trim();
  // A method that edits the full branch has no plain pass at this step.
  const model = answer.edited ? `The model, as ${answer.title} edits it,` : "The plain model";
  const outcome = answer.changed[step] ? `${answer.title} put “${named(chosen)}” ahead` : `sampling drew “${named(chosen)}”`;
  byId("choice").textContent =
    `${model} preferred “${named(favourite)}” here` + (chosen === favourite ? ", and it was chosen." : `; ${outcome}.`);
  document.querySelector(".picked").textContent = named(chosen);
}

function showAttention(attention) {
  const [byVision, byDecoder] = [ranked(data.vision), ranked(attention)];
  const row = (name, measure) => ({ cells: [name, ...TOP_COUNTS.map(measure)] });
  const rows = [
    row("encoder", (count) => shareOf(data.vision, byVision.slice(0, count))),
    row("decoder", (count) => shareOf(attention, byDecoder.slice(0, count))),
  ];
  let summary = `The tokens shown get ${percent(sum(attention))} of the decoder's attention`;
  if (data.patches) {
    const common = (count) => byVision.slice(0, count).filter((index) => byDecoder.slice(0, count).includes(index));
    rows.push(row("overlap, H", (count) => common(count).length / count));
    summary += `; the encoder's top three take F = ${percent(shareOf(attention, byVision.slice(0, 3)))} of that`;
  }
  fillTable(byId("held"), ["", ...TOP_COUNTS.map((count) => `top ${count}`)], rows);
  byId("decoder-summary").textContent = `${summary}.`;
  (data.patches ? paintMap : paintBars)(byId("decoder"), attention);
}

function pick(answer, step, focus = true) {
  options[picked.answer][picked.step].setAttribute("aria-selected", false);
  Object.assign(picked, { answer, step: Math.max(0, Math.min(step, options[answer].length - 1)) });
  const option = options[answer][picked.step];
  option.setAttribute("aria-selected", true);
  // The picked token is the one stop for the Tab key, so that tabbing onward cannot pick another.
  options.flat().forEach((each) => (each.tabIndex = each === option ? 0 : -1));
  if (focus) option.focus();
  showCandidates(data.answers[answer], picked.step);
  showAttention(decoderMaps[answer](picked.step));
}

function nextChanged() {
  const last = data.answers.length - 1;
  const { changed } = data.answers[last];
  const later = changed.indexOf(true, picked.answer === last ? picked.step + 1 : 0);
  return changed.includes(true) && [last, later < 0 ? changed.indexOf(true) : later];
}

function onKey(event) {
  const { answer, step } = picked;
  const inAnswer = event.target.closest(".answer");
  // Outside an answer, Home and End keep scrolling the page.
  const other = options.length > 1 && [(answer + 1) % options.length, step];
  const target = {
    ArrowLeft: [answer, step - 1],
    ArrowRight: [answer, step + 1],
    ArrowUp: other,
    ArrowDown: other,
    Home: inAnswer && [answer, 0],
    End: inAnswer && [answer, Infinity],
    n: nextChanged(),
  }[event.key];
  if (target && !(event.altKey || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    pick(...target);
  }
}

// The map over a strip that says what its colours, or its bars, stand for.
function withScale(id, values) {
  const map = byId(id);
  const size = { width: Math.max(map.width, data.bar.width), height: map.height + data.bar.height };
  const sheet = Object.assign(document.createElement("canvas"), size);
  const context = Object.assign(sheet.getContext("2d"), { fillStyle: "#fff", font: "18px system-ui, sans-serif" });
  context.fillRect(0, 0, sheet.width, sheet.height);
  context.drawImage(map, 0, 0);
  const [margin, peak] = [12, percent(shareOf(values, ranked(values).slice(0, 1)))];
  const write = (text, textAlign, x) => Object.assign(context, { textAlign, fillStyle: "#000" }).fillText(text, x, map.height + 53);
  if (id === "decoder" && !data.patches) {
    write(`One bar for each image token. The tallest holds ${peak} of their attention.`, "center", sheet.width / 2);
    return sheet;
  }
  const length = sheet.width - 2 * margin;
  for (let x = 0; x < length; x++) {
    context.fillStyle = colour(x / (length - 1), true);
    context.fillRect(margin + x, map.height + margin, 1, 18);
  }
  write("0%", "left", margin);
  write("share of this map's attention", "center", sheet.width / 2);
  write(peak, "right", sheet.width - margin);
  return sheet;
}

function save(id) {
  const { answer, step } = picked;
  const name = id === "vision" ? id : `${data.answers[answer].name}-${String(step + 1).padStart(4, "0")}`;
  const coloured = byId("heat").checked || (id === "decoder" && !data.patches);
  const sheet = coloured ? withScale(id, id === "vision" ? data.vision : decoderMaps[answer](step)) : byId(id);
  Object.assign(document.createElement("a"), { href: sheet.toDataURL("image/png"), download: `${name}.png` }).click();
}

function start() {
  data.answers.forEach((answer, index) =>
    options[index].forEach((option, step) => {
      option.classList.toggle("changed", answer.changed[step]);
      option.classList.toggle("fork", step === data.agreed);
      option.classList.toggle("newline", answer.tokens[step].includes("\n"));
      option.classList.toggle("end", answer.stop === "eos" && step === answer.tokens.length - 1);
      option.onfocus = () => pick(index, step, false);
    }),
  );
  const stops = Array.from({ length: 33 }, (_, at) => colour(at / 32, true));
  byId("scale").style.background = `linear-gradient(to right, ${stops})`;
  byId("vision-summary").textContent =
    `The framed tokens, ${data.outliers.length} of ${data.vision.length}, hold ` +
    `${percent(shareOf(data.vision, data.outliers))} of the attention.`;
  document.onkeydown = onKey;
  document.querySelectorAll("[data-save]").forEach((button) => (button.onclick = () => save(button.dataset.save)));
  const repaint = () => {
    paintMap(byId("vision"), data.vision);
    pick(picked.answer, picked.step, false);
  };
  byId("heat").onchange = repaint;
  Object.assign(picked, { answer: options.length - 1, step: Math.max(0, data.answers.at(-1).changed.indexOf(true)) });
  repaint();
}

window.onload = start;
