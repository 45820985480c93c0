// One answer on a budget, coloured by the tiers that wrote it.

import { fetchAnswer } from "./answer.js";
import { byId, element, rounded, sized, tinted, verdict } from "./dom.js";
import { answerLength, leadIn, promptBody } from "./prompt.js";
import { forecastMs, tierMix } from "./tiers.js";

const SHORTEST_PROPOSAL_MS = 100; // below this, one hiccup of the machine decides the outcome

const [slider, field] = [byId("budget-slider"), byId("budget-ms")];
let chosen = false; // until a budget is picked or used, it follows the forecasts

function setBudget(ms) {
  field.value = Math.max(1, Math.round(ms));
  slider.setAttribute("aria-valuetext", `${field.value} milliseconds`);
}

export function linkBudgetControls() {
  slider.oninput = () => {
    chosen = true;
    setBudget(slider.valueAsNumber);
  };
  field.oninput = () => {
    chosen = true;
    slider.value = field.value;
  };
}

// Spreads the slider around what the tiers need, and proposes a budget that leaves the top one no time to spare.
export function fitBudget(tiers) {
  const tokens = answerLength() || 1;
  const [low, top] = [tiers[0], tiers.at(-1)];
  const [fast, slow] = [forecastMs(low, tokens), forecastMs(top, tokens)];
  byId("budget-hint").textContent = `Forecast: ${rounded(fast)} ms at ${low.name}, ${rounded(slow)} ms at ${top.name}`;
  // Whole numbers: at a fractional end, Chromium can round the slider out of range and then block the form.
  Object.assign(slider, { min: Math.ceil(fast / 2), max: Math.ceil(2 * Math.max(slow, SHORTEST_PROPOSAL_MS)) });
  if (!chosen) setBudget(Math.max(slow, SHORTEST_PROPOSAL_MS));
  slider.value = field.value;
}

export async function writeOnBudget(tiers, signal) {
  const budget = field.valueAsNumber;
  chosen = true;
  const body = promptBody();
  const answer = byId("answer");
  answer.replaceChildren(leadIn(body.prompt));
  showMix([]);
  const own = { ...body, latency_budget_ms: budget };
  const routing = await fetchAnswer(own, forecastMs(tiers.at(-1), body.max_tokens), signal, (text, name) => {
    if (answer.lastChild.dataset.tier !== name) {
      const run = tinted(element("span"), tiers.find((tier) => tier.name === name));
      answer.append(Object.assign(run, { title: name }));
    }
    answer.lastChild.append(text);
  });
  showMix(tierMix(tiers, routing.segments));
  const times = ` ${rounded(routing.elapsed_ms)} ms of the ${rounded(budget)} allowed.`;
  return routing.budget_met ? [verdict(true, "Budget kept:"), times] : [verdict(false, "Budget missed:"), times];
}

function showMix(mix) {
  byId("shares").replaceChildren(...mix.map(({ tier, share }) => sized(tinted(element("div"), tier), share)));
  const entries = mix.map(({ tier, tokens }) => tinted(element("li", "", `${tier.name}: ${tokens} tokens`), tier));
  byId("segments").replaceChildren(...entries);
}
