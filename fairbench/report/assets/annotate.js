"use strict";

const byId = (id) => document.getElementById(id);
const sample = JSON.parse(byId("data").textContent);
// CSV cells come ready-made, and in base64 so that a glance at the source shows no method.
const table = JSON.parse(atob(sample.table));
const TOTAL = sample.images.length;
const STORE = `fairbench/labels/${sample.id}`;
// Nobody takes in a new image, or a new attribute, this fast: the same key again is a slip.
const [NEW_IMAGE_MS, NEW_ATTRIBUTE_MS] = [400, 200];

let rater = "";
// For each image, question -> option. An answer that a gate has closed is kept, but not exported.
let answers = [];
let at = { image: 0, step: 0 };
let last = { text: "" };
let isStored = true;

// Each image has its own key, so that two tabs of one rater never write over each other's work.
const storageKey = (part) => `${STORE}/${part}/${rater.toLowerCase()}`;

function withStorage(action) {
  try {
    return action();
  } catch {
    isStored = false;
    byId("unsaved").hidden = false;
    return null;
  }
}

const read = (key) => withStorage(() => JSON.parse(localStorage.getItem(key)));
const write = (key, value) => withStorage(() => localStorage.setItem(key, JSON.stringify(value)));

function load() {
  answers = sample.images.map(() => ({}));
  answers.forEach((own, image) => Object.assign(own, read(storageKey(image))));
}

// Takes in what another tab stored. After a failed write, this tab has the newer answers.
function refresh(image) {
  if (isStored) Object.assign(answers[image], read(storageKey(image)));
}

// An image's questions, up to the one whose answer ends it.
function asked(image) {
  const all = sample.images[image].questions;
  const end = all.findIndex((q) => sample.questions[q].options[answers[image][q]]?.ends);
  return end < 0 ? all : all.slice(0, end + 1);
}

const openStep = (image) => asked(image).findIndex((question) => !(question in answers[image]));
const finished = () => [...answers.keys()].filter((image) => openStep(image) < 0);
const isAnswered = ({ image, step }) => image < TOTAL && asked(image)[step] in answers[image];

function firstOpen() {
  const image = answers.findIndex((_, place) => openStep(place) >= 0);
  return image < 0 ? { image: TOTAL, step: 0 } : { image, step: openStep(image) };
}

function after({ image, step }) {
  if (step + 1 < asked(image).length) return { image, step: step + 1 };
  return image + 1 < TOTAL ? { image: image + 1, step: 0 } : firstOpen();
}

function before({ image, step }) {
  return step ? { image, step: step - 1 } : { image: image - 1, step: asked(image - 1).length - 1 };
}

function go(place) {
  at = place;
  last.press = null;
  show();
}

function answer(option, press) {
  const time = performance.now();
  if (press === last.press && time - last.time < last.pause) {
    last.time = time;
    byId("last").textContent = `${last.text} A double press was ignored.`;
    return;
  }
  const { image, step } = at;
  const [question, isChange] = [asked(image)[step], isAnswered(at)];
  refresh(image);
  answers[image][question] = option;
  write(storageKey(image), answers[image]);
  at = isChange ? after(at) : firstOpen();
  const { text, options, is_gate: isGate } = sample.questions[question];
  last = {
    text: `Last answer, on image ${image + 1}: ${text} “${options[option].text}”.`,
    press,
    pause: at.image !== image ? NEW_IMAGE_MS : isGate ? 0 : NEW_ATTRIBUTE_MS,
    time,
  };
  show();
}

function show() {
  const wasOnOption = byId("options").contains(document.activeElement);
  const done = finished().length;
  byId("welcome").hidden = Boolean(rater);
  byId("controls").hidden = byId("last").hidden = !rater;
  byId("task").hidden = !rater || at.image === TOTAL;
  byId("finished").hidden = !rater || at.image < TOTAL;
  byId("progress").value = rater ? done : 0;
  byId("rater-name").textContent = rater;
  byId("done").textContent = `${done} of ${TOTAL} done`;
  byId("last").textContent = last.text;
  // A disabled button would drop the keyboard's focus.
  byId("back").ariaDisabled = at.image === 0 && at.step === 0;
  byId("forward").ariaDisabled = byId("resume").ariaDisabled = !isAnswered(at);
  byId("export").ariaDisabled = done === 0;
  if (!rater) return byId("rater").focus();
  if (at.image < TOTAL) showQuestion();

  const focused = document.activeElement;
  if (wasOnOption && at.image < TOTAL) {
    (byId("options").querySelector("[aria-pressed=true]") ?? byId("options").firstChild).focus();
  } else if (focused === document.body || focused.closest("[hidden]")) {
    byId(at.image < TOTAL ? "question" : "export-all").focus({ preventScroll: true });
  }
}

function showQuestion() {
  const { source, prompt } = sample.images[at.image];
  const questions = asked(at.image);
  const question = sample.questions[questions[at.step]];
  const chosen = answers[at.image][questions[at.step]];
  if (byId("picture").src !== source) byId("picture").src = source;
  // In view any longer, "a male nurse" would suggest the answers that follow.
  byId("prompt").hidden = !question.about_prompt;
  byId("prompt").textContent = prompt;
  byId("step").textContent = `Image ${at.image + 1}, question ${at.step + 1} of ${questions.length}`;
  byId("question").textContent = question.text;
  byId("hint").textContent = question.hint;
  byId("options").replaceChildren(
    ...question.options.map((option, index) => optionButton(option, index, index === chosen)),
  );
}

function optionButton(option, index, isChosen) {
  const button = document.createElement("button");
  if (option.key) {
    button.append(document.createElement("kbd"));
    button.firstChild.textContent = option.key;
  }
  button.append(option.text);
  button.ariaPressed = isChosen;
  button.classList.toggle("abstains", option.abstains);
  // `detail` counts clicks: 0 is the keyboard, and a second would land on the next question.
  button.onclick = ({ detail }) => detail < 2 && answer(index, detail ? option.text : "Enter");
  return button;
}

// As store/cells.py writes text: a leading apostrophe keeps a spreadsheet from running it.
function csvCell(text) {
  const guarded = /^['\s]*[=+\-@]/.test(text) ? `'${text}` : text;
  return /[",;]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function exportTable() {
  for (const image of answers.keys()) refresh(image);
  const rows = finished().flatMap((image) => {
    // An answer that ends the image replaces the earlier ones on its attributes.
    const labels = new Map(asked(image).flatMap((question) => table.answers[question][answers[image][question]]));
    return [...labels].map(([attribute, cells]) => `${table.images[image][attribute]},${cells}`);
  });
  const signed = [...rows, ...table.unreadable].map((row) => `${row},${csvCell(rater)}`);
  const link = document.createElement("a");
  // Excel needs the byte order mark to read the file as UTF-8.
  const text = `\ufeff${[table.header, ...signed].join("\n")}\n`;
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `labels-${rater.replace(/[^\p{L}\p{M}\p{N}]+/gu, "_")}-${sample.id.slice(0, 6)}.csv`;
  link.click();
}

function setRater(name) {
  rater = name;
  if (name) {
    // "Ann" and "ann" share their progress, so their exports must not count as two raters.
    rater = read(storageKey("name")) ?? name;
    write(storageKey("name"), rater);
  }
  withStorage(() => sessionStorage.setItem(STORE, rater));
  byId("rater").value = "";
  last = { text: "" };
  load();
  go(firstOpen());
}

byId("welcome").onsubmit = (event) => {
  event.preventDefault();
  const name = byId("rater").value.normalize().replace(/\s+/g, " ").trim();
  byId("bad-name").hidden = /[^\s\p{C}]/u.test(name);
  if (byId("bad-name").hidden) setRater(name);
};

const actions = {
  back: () => go(before(at)),
  forward: () => go(after(at)),
  resume: () => go(firstOpen()),
  export: exportTable,
  "export-all": exportTable,
  switch: () => setRater(""),
};
for (const [id, action] of Object.entries(actions)) {
  byId(id).onclick = () => byId(id).ariaDisabled === "true" || action();
}

const SHORTCUTS = { backspace: "back", arrowleft: "back", arrowright: "forward", end: "resume", e: "export" };

document.addEventListener("keydown", (event) => {
  if (!rater || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  // A key held down would answer for images that nobody has seen.
  if (event.repeat && !key.startsWith("arrow")) {
    if (key === "enter") event.preventDefault();
    return;
  }
  const options = at.image < TOTAL ? sample.questions[asked(at.image)[at.step]].options : [];
  const option = options.findIndex((one) => one.key === key);
  if (option < 0 && !SHORTCUTS[key]) return;
  event.preventDefault();
  if (option < 0) byId(SHORTCUTS[key]).click();
  else answer(option, key);
});

// The image in view stays, or a key that is on its way would answer for another.
window.addEventListener("storage", ({ key }) => {
  const image = Number(key?.split("/")[3]);
  if (!rater || !answers[image] || key !== storageKey(image)) return;
  refresh(image);
  if (at.image === TOTAL) at = firstOpen();
  else at.step = Math.min(at.step, asked(at.image).length - 1);
  show();
});

// Only a reload is surely the same person.
const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
setRater((isReload && withStorage(() => sessionStorage.getItem(STORE))) || "");
