// Connects the three panels to the page. One runs at a time, as each would spoil the timings of another.

import { fetchJson } from "./api.js";
import { fitBudget, linkBudgetControls, writeOnBudget } from "./budget.js";
import { burst } from "./burst.js";
import { showLegend } from "./chart.js";
import { compare, showCards } from "./compare.js";
import { byId } from "./dom.js";
import { fetchTiers, isLadder } from "./tiers.js";

let server; // known once it has answered
let running; // the panel at work, and the controller that stops it

async function connect(signal) {
  const { backend, dtype, tiers } = await fetchTiers(signal);
  const [model] = (await fetchJson("v1/models", undefined, signal)).data;
  byId("server").textContent = `${model.id} · ${backend} · ${isLadder(tiers) ? `a ladder of ${tiers.length}` : dtype}`;
  byId("page-error").textContent = "";
  if (!server) showCards(tiers);
  server = { tiers, context: model.max_model_len };
  showLegend(tiers);
  fitBudget(tiers);
}

// The form's button starts the action, and stops it when pressed again. The action returns its closing words.
function attach(form, action) {
  const [button, error, status] = ["button", "[role=alert]", "[role=status]"].map((part) => form.querySelector(part));
  const label = button.textContent;
  form.onsubmit = async (event) => {
    event.preventDefault();
    running?.controller.abort();
    if (running?.form === form) return;
    const own = (running = { form, controller: new AbortController() });
    const { signal } = own.controller;
    error.textContent = status.textContent = "";
    button.textContent = "Stop";
    form.classList.add("running");
    try {
      await connect(signal);
      status.append(...(await action(server.tiers, signal, server.context)));
    } catch (failure) {
      if (signal.aborted) status.textContent = "Stopped.";
      else error.textContent = failure.message;
    } finally {
      if (running === own) running = undefined;
      button.textContent = label;
      form.classList.remove("running");
    }
  };
}

attach(byId("compare"), compare);
attach(byId("budget"), writeOnBudget);
attach(byId("burst"), burst);
linkBudgetControls();
byId("length").oninput = () => server && fitBudget(server.tiers);
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("compare").requestSubmit();
};

connect().catch((failure) => {
  byId("server").textContent = "Not connected";
  byId("page-error").textContent = failure.message;
});
