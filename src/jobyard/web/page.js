// Users' text reaches the page only as textContent, or inside HTML that Jinja has escaped.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const number = (n) => n.toLocaleString("en");
const PAGE = Number(document.body.dataset.pageSize);
const POLL = 2000;
const query = { text: "", state: "", rule: "", longest: false, page: 0 };
const panel = $("#panel");
let shownJob = null;
let shownQuery = null;

// Where jobs come from: the server, or the report itself

async function ask(path, body) {
  const token = new URLSearchParams(location.search).get("token");
  const reply = await fetch(path, {
    headers: { Authorization: `Bearer ${token}` },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => {
    throw new Error("jobyard web does not answer.");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

const served = {
  jobs: (wanted) => ask(`jobs?${new URLSearchParams(wanted)}`),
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
  let texts;
  return {
    jobs({ text, state, rule, longest, page }) {
      const words = text.toLowerCase().split(/\s+/).filter(Boolean);
      if (words.length) {
        texts ??= data.rows.map(([id, , state, , node, reason]) =>
          `${id} ${state} ${node} ${reason}`.toLowerCase(),
        );
      }
      const found = data.rows.filter(
        (row, index) =>
          (!rule || row[1] === rule) &&
          (!state || row[2] === state) &&
          words.every((word) => texts[index].includes(word)),
      );
      if (longest) found.sort((a, b) => b[6] - a[6]);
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

const drawn = new WeakMap();
const FOCUSABLE = "a, button, summary, pre";
const focusKey = (node) => node.getAttribute("href") ?? node.dataset.action ?? node.tagName;

// Replace what `root` holds, and keep the reader's focus, selection, folds and scrolling.
function redraw(root, version, fill = () => (root.innerHTML = version)) {
  const selection = getSelection();
  if (drawn.get(root) === version) return;
  if (drawn.has(root) && !selection.isCollapsed && root.contains(selection.anchorNode)) return;
  const focused = root.contains(document.activeElement) && document.activeElement;
  const alike = () => $$(FOCUSABLE, root).filter((node) => focusKey(node) === focusKey(focused));
  const position = focused && alike().indexOf(focused);
  const folds = new Map($$("details", root).map((fold) => [fold.id, fold.open]));
  const scrolls = $$(".scroll, .log", root).map((box) => ({
    left: box.scrollLeft,
    top: box.scrollHeight - box.scrollTop - box.clientHeight < 4 ? null : box.scrollTop,
  }));
  fill();
  drawn.set(root, version);
  for (const fold of $$("details", root)) fold.open = folds.get(fold.id) ?? fold.open;
  $$(".scroll, .log", root).forEach((box, index) =>
    box.scrollTo(scrolls[index]?.left ?? 0, scrolls[index]?.top ?? box.scrollHeight),
  );
  if (focused) (alike()[position] ?? $(FOCUSABLE, root))?.focus({ preventScroll: true });
}

function jobRow([id, , state, attempts, node, reason, , time]) {
  const href = `#job=${encodeURIComponent(id)}`;
  return element(
    "tr",
    {},
    element("td", { title: id }, element("a", { className: "id", href }, id)),
    element("td", {}, element("span", { className: `state ${state}` }, state)),
    element("td", { className: "n wide" }, attempts || ""),
    element("td", { className: "n" }, time),
    element("td", { className: "wide", title: node }, node),
    element("td", { className: "wide dim", title: reason }, reason),
  );
}

async function showJobs() {
  const asked = JSON.stringify(query);
  const { total, page, rows, actions } = await source.jobs(query);
  if (asked !== JSON.stringify(query)) return;
  const body = $("#table tbody");
  const first = (query.page = page) * PAGE;
  shownQuery = { ...query };
  redraw(body, JSON.stringify(rows), () => body.replaceChildren(...rows.map(jobRow)));
  const range = `${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`;
  const found = total ? range : "No job matches.";
  if ($("#found").textContent !== found) $("#found").textContent = found;
  const bare = !total && !query.text && !query.state && !query.rule;
  $("#jobs").hidden = $('nav [href="#jobs"]').hidden = bare;
  $("#previous").disabled = !page;
  $("#next").disabled = first + PAGE >= total;
  $("#previous").hidden = $("#next").hidden = total <= PAGE;
  for (const button of $$("#bulk button")) {
    const { action } = button.dataset;
    button.hidden = !actions[action];
    button.dataset.count = actions[action];
    button.textContent = `${capital(action)} ${number(actions[action])}…`;
  }
}

function search(changes) {
  Object.assign(query, { page: 0 }, changes);
  if ($("#search").value !== query.text) $("#search").value = query.text;
  $("#state").value = query.state;
  $("#rule").hidden = !query.rule;
  $("#rule").textContent = `Rule: ${query.rule} ×`;
  drawn.delete($("#table tbody"));
  return showJobs();
}

async function showJob(id) {
  const html = await source.job(id);
  const detail = $("#detail");
  if (id !== shownJob) return;
  if (!panel.open) panel.showModal();
  if (html) return redraw(detail, html);
  const name = element("h2", { id: "job-name", className: "id" }, id);
  redraw(detail, id, () => detail.replaceChildren(name, element("p", {}, source.absent)));
}

// A link names a job to open, or a state and a rule to list.
async function follow(hash) {
  const named = new URLSearchParams(hash.slice(1));
  if (named.has("job")) {
    shownJob = named.get("job");
    history.replaceState(null, "", hash);
    if (panel.open) $("#close").focus();
    $("#detail").replaceChildren();
    drawn.delete($("#detail"));
    await showJob(shownJob);
  } else if (named.has("state") || named.has("rule")) {
    await search({ text: "", state: named.get("state") ?? "", rule: named.get("rule") ?? "" });
    $("#jobs").scrollIntoView();
    $("#table a")?.focus({ preventScroll: true });
  }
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
  // While a request is being confirmed, the jobs that it is about must stay the same.
  if (!document.hidden && !$("#confirm").open) await refresh().catch(complain);
  setTimeout(poll, POLL);
}

// Hold, release and cancel

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const EFFECTS = {
  hold: "A held job waits until it is released, in this run and later ones. A running one is stopped.",
  release: "A released job goes on with fresh retries, and with any resources given here.",
  cancel: "A cancelled job is stopped, and taken out of this run. The next run starts it again.",
};

function confirmRequest({ action, count }) {
  const [dialog, form] = [$("#confirm"), $("#confirm form")];
  const jobs = count ? shownQuery : shownJob;
  const subject = count ? `${number(Number(count))} ${count === "1" ? "job" : "jobs"}` : shownJob;
  form.reset();
  $("#question").textContent = `${capital(action)} ${subject}?`;
  $("#effect").textContent = EFFECTS[action];
  $("#problem").textContent = "";
  $("#go").textContent = `${capital(action)} ${count > 1 ? "them" : "it"}`;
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
  if (target && panel.open) await follow(target.hash);
  else target?.focus();
}

addEventListener("click", ({ target }) => {
  if (target.dataset?.action) confirmRequest(target.dataset);
  else if (target.dataset?.job) follow(`#job=${target.dataset.job}`);
  else if (target.closest("#table td") && !target.closest("a") && getSelection().isCollapsed) {
    follow($("a", target.closest("tr")).hash);
  }
});
addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (href?.includes("=") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    follow(href);
  }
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
addEventListener("hashchange", () => follow(location.hash));
addEventListener("unhandledrejection", (event) => complain(event.reason));
panel.onclick = (event) => event.clientX < panel.offsetLeft && event.target === panel && panel.close();
panel.onclose = () => {
  if (panel.open) return;
  $$("#table a").find((link) => link.textContent === shownJob && document.activeElement.closest("#table"))?.focus();
  shownJob = null;
  history.replaceState(null, "", location.href.split("#")[0]);
};
$("#close").onclick = () => panel.close();
$("#search").oninput = (event) => search({ text: event.target.value });
$("#state").onchange = (event) => search({ state: event.target.value });
$("#order").onchange = (event) => search({ longest: Boolean(event.target.value) });
$("#rule").onclick = () => ($("#search").focus(), search({ rule: "" }));
$("#previous").onclick = () => search({ page: query.page - 1 });
$("#next").onclick = () => search({ page: query.page + 1 });

await showJobs();
await follow(location.hash);
if (live) poll();
