// The budget's slider and field.

import { byId, numberIn, rounded } from "./dom.js";
import { answerLength } from "./settings.js";
import { forecastMs } from "./tiers.js";

// The forecast is for a short prompt, and the router keeps a margin of its own, so the suggestion is well above it.
const SLACK = 2;
const SHORTEST_SUGGESTION_MS = 250; // below this, one hiccup of the machine decides the outcome
const DRIFT = 1.3; // forecasts waver, and a suggestion within this factor of the latest stays as it is

const [slider, field] = [byId("budget-slider"), byId("budget-ms")];
let chosen = false; // until a budget is picked, it follows the forecasts

function setBudget(ms) {
  field.value = Math.max(1, Number(ms.toPrecision(2)));
  slider.setAttribute("aria-valuetext", `${field.value} milliseconds`);
}

export const budgetMs = () => numberIn(field);

export function forgetBudget() {
  chosen = false;
  field.value = "";
}

export function linkBudgetControls() {
  slider.oninput = () => {
    chosen = true;
    setBudget(Math.round(slider.valueAsNumber));
  };
  field.oninput = () => {
    chosen = true;
    slider.value = field.value;
  };
}

// Spreads the slider around what the tiers need, and suggests a budget in which the top one has time to spare.
export function fitBudget(tiers) {
  if (slider.matches(":active")) return; // its ends must not move under the pointer
  const tokens = Math.max(answerLength() || 1, 1);
  const [low, top] = [tiers[0], tiers.at(-1)];
  const [fast, slow] = [forecastMs(low, tokens), forecastMs(top, tokens)];
  const times = low === top ? `${rounded(slow)} ms` : `${rounded(fast)}\u00a0ms at ${low.name}, ${rounded(slow)}\u00a0ms at ${top.name}`;
  byId("budget-hint").textContent = `Forecast for ${rounded(tokens)} tokens: ${times}`;
  const suggested = Math.max(SLACK * slow, SHORTEST_SUGGESTION_MS);
  const close = Math.abs(Math.log(field.valueAsNumber / suggested)) < Math.log(DRIFT);
  if (!chosen && !close && document.activeElement !== field) setBudget(suggested);
  // Whole numbers: at a fractional end, Chromium can round the slider out of range.
  Object.assign(slider, { min: Math.ceil(fast / 2), max: Math.ceil(1.5 * suggested) });
  slider.value = field.value;
}
