// Users' text reaches the page only as textContent, or inside HTML that Jinja has escaped.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const number = (n) => n.toLocaleString("en");
const PAGE = Number(document.body.dataset.pageSize);
const POLL = 2000;
const TOKEN = new URLSearchParams(location.search).get("token");
const EVERY_JOB = { text: "", state: "", rule: "", kind: "", run: "", order: "", page: 0 };
const query = { ...EVERY_JOB };
const panel = $("#panel");
let shownJob = null;
let shownSelection = null; // the server's key for the jobs that the bulk buttons count

// Where jobs come from: the server, or the report itself

async function ask(path, body) {
  const reply = await fetch(path, {
    headers: { Authorization: `Bearer ${TOKEN}` },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => {
    throw new Error("jobyard web does not answer.");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// The fields of `JobRow`
function toJob([id, rule, state, attempts, node, reason, seconds, time, peak, memory, kind, run, outputs]) {
  return { id, rule, state, attempts, node, reason, seconds, time, peak, memory, kind, run, outputs };
}

// As `JobTable._named`
function named(jobs, word) {
  const special = { "*": ".*", "?": "." };
  const source = word.replace(/[.*+?^${}()|[\]\\/]/g, (letter) => special[letter] ?? `\\${letter}`);
  const [pattern, part] = [new RegExp(`^${source}$`, "su"), word.toLowerCase()];
  const path = word.replace(/^(\.\/)+|\/$/g, "");
  for (const matches of [
    (job) => job.id === word || job.rule === word,
    (job) => pattern.test(job.id) || pattern.test(job.rule),
    (job) => job.outputs.includes(path),
    (job) => job.node === word,
    (job) => job.id.toLowerCase().startsWith(part),
    (job) => job.id.toLowerCase().includes(part),
  ]) {
    const found = jobs.filter(matches);
    if (found.length) return found;
  }
  return [];
}

const served = {
  async jobs(wanted) {
    const found = await ask(`jobs?${new URLSearchParams(wanted)}`);
    return { ...found, rows: found.rows.map(toJob) };
  },
  job: (id) => ask(`job?${new URLSearchParams({ id })}`),
  absent: "This job is not part of the latest run.",
};

async function carried(data) {
  if (typeof data === "string") {
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    data = await new Response(stream).json();
  }
  const details = new Map(data.details);
  const rows = data.rows.map(toJob);
  return {
    jobs({ text, state, rule, kind, run, order, page }) {
      let chosen = text.trim() ? named(rows, text.trim()) : rows;
      if (!chosen.length) chosen = text.trim().split(/\s+/).flatMap((word) => named(rows, word));
      const isChosen = new Set(chosen);
      const found = rows.filter(
        (job) =>
          isChosen.has(job) &&
          (!rule || job.rule === rule) &&
          (!state || job.state === state) &&
          (!kind || job.kind === kind) &&
          (!run || String(job.run) === run),
      );
      const amount = { time: "seconds", memory: "peak" }[order];
      if (amount) found.sort((a, b) => b[amount] - a[amount]);
      page = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE) - 1));
      return { total: found.length, page, rows: found.slice(page * PAGE, (page + 1) * PAGE) };
    },
    job: (id) => details.get(id),
    absent:
      `This report has the attempts and logs of ${number(details.size)} jobs, and not of this one. ` +
      "In the run's folder, jobyard history and jobyard logs show them.",
  };
}

const live = !$("#data");
const source = live ? served : await carried(JSON.parse($("#data").textContent));

// Drawing

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const keyOf = (node) =>
  [node.nodeName, node.id, node.dataset?.action, node.dataset?.key, node.getAttribute?.("href")].join();
const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 4;

// Make `old` like `wanted` with the fewest changes, which keeps the reader's focus, selection, folds
// and scrolling. A log that is being read is left as it is.
function patch(old, wanted) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  if (old.matches(".log")) {
    const selection = getSelection();
    const isRead = !isAtEnd(old) || (!selection.isCollapsed && selection.containsNode(old, true));
    if (old.classList.toggle("paused", isRead && old.textContent !== wanted.textContent)) return;
    if (old.textContent === wanted.textContent) return;
    old.textContent = wanted.textContent;
    return old.scrollTo(0, old.scrollHeight);
  }
  if (old.isEqualNode(wanted)) return;
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...wanted.childNodes]);
}

function patchChildren(parent, wanted) {
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const key = keyOf(node);
    spare.get(key)?.push(node) ?? spare.set(key, [node]);
  }
  const pairs = wanted.map((node) => [spare.get(keyOf(node))?.pop(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [old, node] of pairs) {
    if (old) patch(old, node);
    // A node that is moved loses its focus and selection, so let text move instead.
    while (old?.tagName && next && !next.tagName) next = next.nextSibling;
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
  }
}

function redraw(root, html) {
  const { content } = element("template", { innerHTML: html });
  for (const link of $$(".whole", content)) {
    link.setAttribute("href", `${link.getAttribute("href")}&token=${TOKEN}`);
  }
  const known = $$(".log", root);
  patchChildren(root, [...content.childNodes]);
  for (const log of $$(".log", root)) if (!known.includes(log)) log.scrollTo(0, log.scrollHeight);
}

function jobRow({ id, state, attempts, node, reason, time, memory }) {
  const href = `#job=${encodeURIComponent(id)}`;
  const row = element(
    "tr",
    {},
    element("td", {}, element("a", { className: "id", href }, id)),
    element("td", {}, element("span", { className: `state ${state}` }, state)),
    element("td", { className: "n wide" }, attempts || ""),
    element("td", { className: "n" }, time),
    element("td", { className: "n" }, memory),
    element("td", { className: "wide", title: node }, node),
    element("td", { className: "wide dim", title: reason }, reason),
  );
  row.dataset.key = id;
  return row;
}

async function showJobs() {
  const asked = JSON.stringify(query);
  const { total, page, rows, actions, selection } = await source.jobs(query);
  if (asked !== JSON.stringify(query)) return;
  const first = (query.page = page) * PAGE;
  shownSelection = selection;
  patchChildren($("#table tbody"), rows.map(jobRow));
  const range = `${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`;
  const found = total ? range : "No job matches.";
  if ($("#found").textContent !== found) $("#found").textContent = found;
  const bare = !total && !query.text && !query.state && !query.rule && !query.kind && !query.run;
  $("#jobs").hidden = $('nav [href="#jobs"]').hidden = bare;
  $("#previous").disabled = !page;
  $("#next").disabled = first + PAGE >= total;
  $("#previous").hidden = $("#next").hidden = total <= PAGE;
  for (const button of $$("#bulk button")) {
    const { action } = button.dataset;
    button.hidden = !actions[action];
    button.textContent = `${capital(action)} ${number(actions[action])}…`;
  }
}

async function showJob(id) {
  const html = await source.job(id);
  const detail = $("#detail");
  if (id !== shownJob) return;
  if (!panel.open) panel.showModal();
  if (html) return redraw(detail, html);
  const name = element("h2", { id: "job-name", className: "id" }, id);
  patchChildren(detail, [name, element("p", {}, source.absent)]);
}

// The search and the open job are kept in the address, for Back and for reloading

function remember({ isStep = false } = {}) {
  const kept = Object.entries({ ...query, job: shownJob }).filter(([, value]) => value);
  const address = location.href.split("#")[0] + (kept.length ? `#${new URLSearchParams(kept)}` : "");
  if (address !== location.href) history[isStep ? "pushState" : "replaceState"](null, "", address);
}

function search(changes, how) {
  Object.assign(query, { page: 0 }, changes);
  if ($("#search").value !== query.text) $("#search").value = query.text;
  $("#state").value = query.state;
  query.order = Object.assign($("#order"), { value: query.order }).value;
  const narrowed = [query.run && `Run ${query.run}`, query.rule, query.kind].filter(Boolean);
  $("#rule").hidden = !narrowed.length;
  $("#rule").textContent = `${narrowed.join(": ")} ×`;
  remember(how);
  return showJobs();
}

function openJob(id, how) {
  shownJob = id;
  remember(how);
  if (panel.open) $("#close").focus();
  $("#detail").replaceChildren();
  return showJob(id);
}

function queryIn(named) {
  const given = Object.keys(EVERY_JOB).map((name) => [name, named.get(name) ?? ""]);
  return { ...Object.fromEntries(given), page: parseInt(named.get("page")) || 0 };
}

// A link names a job to open, or the jobs to list.
async function follow(hash, how = { isStep: true }) {
  const named = new URLSearchParams(hash.slice(1));
  if (named.has("job")) return openJob(named.get("job"), how);
  await search({ ...queryIn(named), order: query.order }, how);
  $("#jobs").scrollIntoView();
  $("#table a")?.focus({ preventScroll: true });
}

async function restore() {
  const named = new URLSearchParams(location.hash.slice(1));
  shownJob = named.get("job");
  await search(queryIn(named));
  if (shownJob === null) panel.close();
  else await openJob(shownJob);
}

async function refresh() {
  for (const [name, html] of Object.entries(await ask("sections"))) {
    redraw($(`#${name}`), html);
    $(`nav [href="#${name}"]`)?.toggleAttribute("hidden", !html);
  }
  document.title = `${$(".headline").dataset.title} · ${document.title.split(" · ").slice(-2).join(" · ")}`;
  await Promise.all([showJobs(), shownJob !== null && showJob(shownJob)]);
  $("#lost").hidden = true;
}

function complain(error) {
  $("#lost").hidden = false;
  $("#lost").textContent = `This page is no longer up to date. ${error.message}`;
}

async function poll() {
  if (!document.hidden) await refresh().catch(complain);
  setTimeout(poll, POLL);
}

// Hold, release and cancel

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const EFFECTS = {
  hold: "A held job waits until it is released, in this run and later ones. A running one is stopped.",
  release: "A released job goes on with fresh retries, and with any resources given here.",
  cancel: "A cancelled job is stopped, and taken out of this run. The next run starts it again.",
};

const jobCount = (n) => `${number(n)} ${n === 1 ? "job" : "jobs"}`;

function ruleLine([rule, ids]) {
  const rest = ids.length > 5 ? ` and ${number(ids.length - 5)} more` : "";
  const names = element("span", { className: "id dim" }, ids.slice(0, 5).join(", ") + rest);
  return element("li", {}, element("b", {}, rule), `, ${jobCount(ids.length)}: `, names);
}

// The request carries the ids that the dialog names, so that it can reach no other job.
async function confirmRequest(action, isBulk) {
  const [dialog, form] = [$("#confirm"), $("#confirm form")];
  const asked = new URLSearchParams({ key: shownSelection, action });
  const rules = isBulk ? await ask(`selection?${asked}`) : [];
  if (!rules) return announce("The list has changed. Look at it again."), showJobs();
  const jobs = isBulk ? rules.flatMap(([, ids]) => ids) : [shownJob];
  const more = rules.length > 200 ? [element("li", {}, `${number(rules.length - 200)} more rules`)] : [];
  form.reset();
  $("#question").textContent = `${capital(action)} ${isBulk ? jobCount(jobs.length) : shownJob}?`;
  $("#chosen").replaceChildren(...rules.slice(0, 200).map(ruleLine), ...more);
  $("#effect").textContent = EFFECTS[action];
  $("#problem").textContent = "";
  $("#go").textContent = `${capital(action)} ${jobs.length > 1 ? "them" : "it"}`;
  $("fieldset", form).hidden = action !== "release";
  form.onsubmit = async (event) => {
    event.preventDefault();
    const filled = [...new FormData(form)].filter(([, text]) => text.trim());
    const { reason, ...resources } = Object.fromEntries(filled);
    $("#go").disabled = true;
    try {
      announce(await ask("steer", { action, jobs, reason, resources }));
      dialog.close();
      refresh().catch(complain);
    } catch (error) {
      $("#problem").textContent = error.message;
    }
    $("#go").disabled = false;
  };
  $("#back").onclick = () => dialog.close();
  dialog.showModal();
}

function announce(text) {
  const toast = $(panel.open ? "#panel .toast" : "body > .toast");
  toast.textContent = text;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (toast.textContent = ""), 4000 + 50 * text.length);
}

// Mouse and keyboard

async function step(by) {
  const links = $$("#table a");
  const here = (link) => (panel.open ? link.textContent === shownJob : link === document.activeElement);
  const index = links.findIndex(here);
  let target = links[index < 0 ? 0 : index + by];
  if (!target && !$(by > 0 ? "#next" : "#previous").disabled) {
    await search({ page: query.page + by });
    target = $$("#table a").at(by > 0 ? 0 : -1);
  }
  if (target && panel.open) await follow(target.hash, { isStep: false });
  else target?.focus();
}

addEventListener("click", ({ target }) => {
  if (target.dataset?.action) confirmRequest(target.dataset.action, Boolean(target.closest("#bulk")));
  else if (target.dataset?.job) follow(`#job=${target.dataset.job}`);
  else if (target.closest("#table td") && !target.closest("a") && getSelection().isCollapsed) {
    follow($("a", target.closest("tr")).hash);
  }
});
addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (!href?.startsWith("#") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (href.includes("=")) follow(href);
  else Object.assign($(href), { tabIndex: -1 }).focus({ preventScroll: true }), $(href).scrollIntoView();
});
addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || $("#confirm")?.open) return;
  const typing = target.matches("input, select");
  const inList = target.closest("#table, #search");
  if (key === "/" && !typing && !panel.open) $("#search").select(), $("#search").focus();
  else if ((key === "j" && !typing) || (key === "ArrowDown" && inList)) step(1);
  else if ((key === "k" && !typing) || (key === "ArrowUp" && inList)) step(-1);
  else if (key === "Enter" && target.id === "search") search({}).then(() => step(1));
  else return;
  event.preventDefault();
});
addEventListener("popstate", restore);
addEventListener("unhandledrejection", (event) => complain(event.reason));
panel.onclick = (event) => {
  if (event.clientX < panel.offsetLeft && event.target === panel) panel.close();
};
panel.onclose = () => {
  if (panel.open) return;
  $$("#table a").find((link) => link.textContent === shownJob && document.activeElement.closest("#table"))?.focus();
  shownJob = null;
  remember({ isStep: true });
};
$("#close").onclick = () => panel.close();
$("#search").oninput = (event) => search({ text: event.target.value });
$("#state").onchange = (event) => search({ state: event.target.value });
$("#order").onchange = (event) => search({ order: event.target.value });
$("#rule").onclick = () => ($("#search").focus(), search({ rule: "", kind: "", run: "" }));
$("#previous").onclick = () => search({ page: query.page - 1 });
$("#next").onclick = () => search({ page: query.page + 1 });

await restore();
if (live) poll();
