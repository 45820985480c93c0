// Connects the three panels to the page. One runs at a time, as each would spoil the timings of another.

import { budgetMs, fitBudget, forgetBudget, linkBudgetControls } from "./budget.js";
import { burst } from "./burst.js";
import { resetChart } from "./chart.js";
import { compare, showCards } from "./compare.js";
import { clearConversation, converse } from "./conversation.js";
import { byId } from "./dom.js";
import { connect, follow } from "./server.js";
import { applyMode, fitSettings } from "./settings.js";

let server; // known once it has answered
let running; // the panel at work, and the controller that stops it

function clearPanel(form) {
  for (const line of form.querySelectorAll("[role=alert], [role=status]")) line.textContent = "";
}

// Takes away all that was written in another mode, or by another model.
function startAfresh() {
  applyMode();
  clearConversation();
  document.querySelectorAll(".panel").forEach(clearPanel);
  if (server) showCards(server.tiers);
}

function onServer(latest, changed) {
  const first = !server;
  server = latest;
  if (changed) {
    if (!first) forgetBudget();
    document.body.dataset.tiers = server.tiers.length > 1 ? "several" : "one";
    fitSettings(server);
    resetChart(server.tiers);
    startAfresh();
  }
  if (changed || !running) fitBudget(server.tiers);
}

// The form's button starts the action, and stops it when pressed again. The action returns its final status.
function attach(form, action) {
  const [error, status] = ["[role=alert]", "[role=status]"].map((part) => form.querySelector(part));
  form.onsubmit = async (event) => {
    event.preventDefault();
    running?.controller.abort();
    if (running?.form === form) return;
    const own = (running = { form, controller: new AbortController() });
    const { signal } = own.controller;
    clearPanel(form);
    form.classList.add("running");
    try {
      status.append(...(await action(await connect(onServer, signal), signal)));
    } catch (failure) {
      if (signal.aborted) status.textContent = "Stopped.";
      else error.textContent = failure.message;
    } finally {
      if (running === own) running = undefined;
      form.classList.remove("running");
    }
  };
}

function submitOnEnter(field, wanted) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !wanted(event)) return;
    event.preventDefault();
    if (running?.form !== field.form) field.form.requestSubmit();
  };
}

attach(byId("compare"), compare);
attach(byId("budget"), (server, signal) => converse(server, budgetMs(), signal));
attach(byId("burst"), burst);
submitOnEnter(byId("prompt"), (event) => event.ctrlKey || event.metaKey);
submitOnEnter(byId("message"), (event) => !event.shiftKey);
linkBudgetControls();
byId("length").addEventListener("input", () => server && fitBudget(server.tiers));
byId("mode").addEventListener("change", () => {
  running?.controller.abort();
  startAfresh();
  if (server) fitBudget(server.tiers);
});
byId("new-chat").onclick = () => {
  if (running?.form === byId("budget")) running.controller.abort();
  clearConversation();
  clearPanel(byId("budget"));
  byId("message").focus();
};

follow(onServer, () => Boolean(running));
