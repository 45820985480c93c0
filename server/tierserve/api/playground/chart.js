// The burst's chart. Each wave is a column: how many requests it had, which tiers wrote them, and how long they took.

import { byId, element, rounded, sized, tinted } from "./dom.js";

export function resetChart(tiers) {
  const promise = tiers.length > 1 ? "the tiers drop, the budgets hold, and quality come back" : "the answers slow down as the waves grow";
  byId("waves").dataset.empty = `Watch ${promise}.`;
  byId("waves").replaceChildren();
  byId("deadline").textContent = "budget";
  byId("burst-legend").replaceChildren(...tiers.map((tier) => tinted(element("li", "", tier.name), tier)).reverse());
}

export function drawWaves(waves, budgetMs) {
  const largest = Math.max(...waves.map((wave) => wave.size));
  byId("deadline").textContent = `budget ${rounded(budgetMs)} ms`;
  byId("waves").replaceChildren(...waves.map((wave) => column(wave, largest, budgetMs)));
}

function column({ size, kept, slowestMs, mix }, largest, budgetMs) {
  const made = element(
    "li",
    "",
    sized(element("div", "count", String(size)), size / largest),
    element("div", "stack for-several", ...mix.map(({ tier, share }) => sized(tinted(element("div"), tier), share))),
    sized(element("div", `time ${kept === size ? "kept" : "missed"}`), slowestMs / budgetMs),
  );
  const shares = mix.map(({ tier, share }) => `${tier.name} ${Math.round(100 * share)}%`).join(", ");
  made.ariaLabel = made.title = `${kept} of ${size} on time, the slowest in ${rounded(slowestMs)} ms: ${shares}`;
  return made;
}
