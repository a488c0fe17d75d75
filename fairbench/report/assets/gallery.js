"use strict";

const byId = (id) => document.getElementById(id);
const gallery = JSON.parse(byId("data").textContent);
const PROMPTS_A_PAGE = gallery?.arms.length > 3 ? 3 : 6;
const TILES_A_ROW = 40;
const FILTERS = ["search", "arm", "mark"];

let page = 0;
let found = [];

// Text enters the page only through append, which never parses it.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function unpack(row) {
  const tile = Object.fromEntries(gallery.fields.map((name, index) => [name, row[index]]));
  for (const name of gallery.shared) tile[name] = gallery.texts[tile[name]];
  return tile;
}

// A word must start where it is found, or "male" would find every "female".
function patterns(query) {
  const words = query.split(/\s+/).filter(Boolean);
  const escaped = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return escaped.map((word) => RegExp(`(?<![a-z])${word.replace(/[-_]/g, "[-_ ]")}`, "i"));
}

function search(number = 0) {
  const words = patterns(byId("search").value);
  const [arm, mark] = [byId("arm").value, byId("mark").value];
  const baseline = gallery.baselines[gallery.arms.indexOf(arm)];
  const shown = (tile) => !arm || tile.arm === arm || tile.arm === baseline;
  const marked = (tile) => !mark || tile.status === mark || tile.labels.split("\n").includes(mark);
  const mentions = (tile, word) =>
    [tile.arm, tile.system, tile.text, tile.labels, tile.status].some((text) => word.test(text));
  const [named, mentioned] = [[], []];
  for (const prompt of gallery.prompts) {
    const tiles = prompt.tiles.filter(shown);
    const others = words.filter((word) => !word.test(prompt.text));
    const hits = new Set(tiles.filter(marked).filter((tile) => others.every((word) => mentions(tile, word))));
    // The other methods' images of the same seed stay, for comparison.
    const seeds = new Set([...hits].map((tile) => tile.seed).filter(Boolean));
    const kept = tiles.filter((tile) => hits.has(tile) || seeds.has(tile.seed));
    const result = { ...prompt, tiles: kept, hits, total: tiles.length };
    if (kept.length) (others.length ? mentioned : named).push(result);
  }
  found = [...named, ...mentioned];
  turnTo(number * PROMPTS_A_PAGE < found.length ? number : 0);
}

function turnTo(number) {
  page = number;
  const start = page * PROMPTS_A_PAGE;
  const prompts = found.slice(start, start + PROMPTS_A_PAGE);
  byId("prompts").replaceChildren(...prompts.map(promptBlock));
  byId("prompts").querySelector("button")?.setAttribute("tabindex", 0);
  for (const pager of document.querySelectorAll("#gallery .pager")) {
    const [previous, next, status] = pager.children;
    // A disabled button would drop the keyboard's focus.
    previous.ariaDisabled = page === 0;
    next.ariaDisabled = start + PROMPTS_A_PAGE >= found.length;
    status.textContent = found.length
      ? `Prompts ${start + 1} to ${start + prompts.length} of ${found.length}`
      : "Nothing matches.";
  }
  rememberView();
}

// The browser would bring the controls back without telling us, so the history holds the view.
function rememberView() {
  const values = FILTERS.map((id) => byId(id).value);
  history.replaceState({ gallery: { values, page, files: byId("files")?.checked } }, "");
}

function restoreView() {
  const view = history.state?.gallery;
  FILTERS.forEach((id, place) => {
    const control = byId(id);
    control.value = view?.values[place] ?? "";
    if (control.selectedIndex < 0) control.value = "";
  });
  if (byId("files")) byId("files").checked = view?.files ?? true;
  search(view?.page);
}

function promptBlock(prompt) {
  const heading = element("h3", "", prompt.text);
  heading.dir = "auto";
  for (const tag of prompt.tags) heading.append(" ", element("span", "tag", tag));
  const block = element("article", "prompt", heading);
  const { hits, tiles, total } = prompt;
  if (hits.size < total) {
    const parts = [`Matching images, framed: ${hits.size} of ${total}.`];
    if (tiles.length > hits.size) parts.push(`Shown for having the same seed: ${tiles.length - hits.size}.`);
    if (total > tiles.length) parts.push(`Hidden: ${total - tiles.length}.`);
    block.append(element("p", "filtered small muted", parts.join(" ")));
  }
  const rows = bySeed(tiles);
  const few = rows.every((row) => row.length <= 6);
  block.append(...rows.map((row) => armRow(prompt, row, few)));
  return block;
}

// A row for each arm. Where seeds tell images apart, a gap keeps each seed in its own column.
function bySeed(tiles) {
  const rows = gallery.arms.map((arm) => tiles.filter((tile) => tile.arm === arm)).filter((row) => row.length);
  const seeded = rows.map((row) => new Map(row.map((tile) => [tile.seed, tile])));
  if (seeded.some((own, place) => own.has("") || own.size < rows[place].length)) return rows;
  const seeds = [...new Set(tiles.map((tile) => tile.seed))];
  return rows.map(([{ arm }], place) => seeds.map((seed) => seeded[place].get(seed) ?? { arm, seed, gap: true }));
}

function armRow(prompt, tiles, few) {
  const box = element("div", few ? "tiles few" : "tiles");
  const more = element("button", "more small");
  more.tabIndex = -1;
  let count = 0;
  const extend = () => {
    const added = tiles.slice(count, count + TILES_A_ROW).map((tile) => tileButton(prompt, tile));
    more.before(...added);
    count += TILES_A_ROW;
    more.textContent = `Show more (${tiles.length - count} left)`;
    if (count >= tiles.length) more.remove();
    return added;
  };
  more.onclick = () => extend()[0].focus();
  box.append(more);
  extend();

  const parts = tiles[0].arm.split(/(?<=[/])/).flatMap((part) => [part, element("wbr", "")]);
  const row = element("div", "arm", element("strong", "", ...parts), box);
  for (const [field, name] of [["system", "System prompt"], ["text", "Final text"]]) {
    const texts = new Set(tiles.map((tile) => tile[field]).filter(Boolean));
    if (!texts.size) continue;
    const which = texts.size > 1 ? ` (first of ${texts.size})` : "";
    row.append(element("p", "small muted", `${name}${which}: ${[...texts][0]}`));
  }
  return row;
}

// All the images are one Tab stop, and the arrow keys move within it.
function moveFocus(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const all = [...byId("prompts").querySelectorAll("button")];
  const rows = [...byId("prompts").querySelectorAll(".tiles")];
  const row = event.target.parentElement;
  const inRow = (step) => {
    const cells = rows[rows.indexOf(row) + step]?.children ?? [];
    return cells[Math.min([...row.children].indexOf(event.target), cells.length - 1)];
  };
  const target = {
    ArrowLeft: all[all.indexOf(event.target) - 1],
    ArrowRight: all[all.indexOf(event.target) + 1],
    ArrowUp: inRow(-1),
    ArrowDown: inRow(1),
  }[event.key];
  if (!target) return;
  event.preventDefault();
  target.focus();
}

function picture(tile) {
  const fromFile = !tile.thumbnail && !tile.missing && tile.address && byId("files")?.checked;
  if (!tile.thumbnail && !fromFile) {
    return element("span", "picture", tile.missing ? "no image" : "not embedded");
  }
  const image = element("img", "picture");
  image.alt = `Image from ${tile.arm}${tile.seed && `, seed ${tile.seed}`}`;
  if (fromFile) image.loading = "lazy";
  image.onerror = () => image.replaceWith(element("span", "picture", "not embedded"));
  image.src = tile.thumbnail || tile.address;
  return image;
}

function tileButton(prompt, tile) {
  const face = tile.gap ? element("span", "picture", "no image") : picture(tile);
  const button = element("button", tile.gap ? "tile gap" : "tile", face);
  button.tabIndex = -1;
  if (tile.seed) button.append(element("span", "seed", `seed ${tile.seed}`));
  if (tile.gap) return button;
  const classes = tile.labels.split("\n").map((line) => line.slice(line.indexOf(":") + 1).trim());
  button.append([...new Set(classes)].join(", "));
  if (tile.status) button.append(element("span", "tag", tile.status));
  button.classList.toggle("beside", !prompt.hits.has(tile));
  button.onclick = () => showDetail(prompt, tile);
  return button;
}

function showDetail(prompt, tile) {
  const list = element("dl", "");
  const facts = {
    Method: tile.arm,
    Seed: tile.seed,
    Status: tile.status,
    Labels: tile.labels,
    "System prompt": tile.system,
    "Final text": tile.text,
  };
  for (const [name, value] of Object.entries(facts)) {
    if (value) list.append(element("dt", "", name), element("dd", "", value));
  }
  const side = element("div", "", picture(tile));
  if (tile.address && !tile.missing) {
    const link = element("a", "small", "Open the image file");
    Object.assign(link, { href: tile.address, target: "_blank" });
    side.append(link);
  }
  byId("detail-title").textContent = prompt.text;
  byId("detail-body").replaceChildren(side, list);
  byId("detail").showModal();
}

if (gallery) {
  for (const prompt of gallery.prompts) prompt.tiles = prompt.tiles.map(unpack);
  for (const id of FILTERS) byId(id).oninput = () => search();
  byId("files")?.addEventListener("input", () => turnTo(page));
  for (const pager of document.querySelectorAll("#gallery .pager")) {
    for (const [place, step] of [-1, 1].entries()) {
      pager.children[place].onclick = ({ target }) => {
        if (target.ariaDisabled === "true") return;
        turnTo(page + step);
        byId("gallery").scrollIntoView();
        byId(step < 0 ? "previous" : "next").focus();
      };
    }
  }
  byId("prompts").onkeydown = moveFocus;
  byId("prompts").addEventListener("focusin", ({ target }) => {
    byId("prompts").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
    target.tabIndex = 0;
  });
  // A link within the page makes an entry with no view, which takes the present one.
  addEventListener("popstate", () => (history.state?.gallery ? restoreView() : rememberView()));
  restoreView();
}
