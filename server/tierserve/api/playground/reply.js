// Draws one answer as it arrives: its reasoning apart, and each stretch in the colour of the tier that wrote it.

import { fetchAnswer } from "./answer.js";
import { element, tinted } from "./dom.js";
import { forecastMs } from "./tiers.js";

const SHOWN_CHARACTERS = 60;
const THINKING_CUTS = {
  deadline: "The reasoning was closed early, to leave time for the answer.",
  length: "The reasoning was closed early, to leave tokens for the answer.",
};

// The end of the prompt, to stand before the text that continues it.
function leadIn(prompt) {
  const characters = [...prompt];
  const cut = characters.length > SHOWN_CHARACTERS ? "…" : "";
  return element("span", "given", cut + characters.slice(-SHOWN_CHARACTERS).join(""));
}

// Resolves to the routing report. `onGrowth` is called with a function that adds to the answer, and must call it.
export async function writeReply(target, { body, limit }, tiers, signal, onGrowth = (grow) => grow()) {
  const parts = { reasoning: element("p", "text"), text: element("p", "text answer") };
  const thoughts = element("details", "reasoning", element("summary", "", "Reasoning"), parts.reasoning);
  Object.assign(thoughts, { open: true, hidden: true });
  if (body.prompt) parts.text.append(leadIn(body.prompt));
  target.replaceChildren(thoughts, parts.text);

  const add = (kind, text, name) => {
    const part = parts[kind];
    if (kind === "reasoning") thoughts.hidden = false;
    if (part.lastChild?.dataset.tier !== name) {
      const tier = tiers.find((tier) => tier.name === name) ?? { name, colour: "var(--edge)" }; // another replica's
      part.append(tinted(element("span"), tier));
    }
    part.lastChild.append(text);
  };
  const remark = (words) => onGrowth(() => target.append(element("p", "remark", words)));

  try {
    const expectedMs = forecastMs(tiers.at(-1), body.max_tokens);
    const { finish_reason, routing } = await fetchAnswer(body, expectedMs, signal, (...piece) => onGrowth(() => add(...piece)));
    if (routing.thinking_cut && !thoughts.hidden) remark(THINKING_CUTS[routing.thinking_cut]);
    if (finish_reason === "length") remark(`Cut off at ${limit}.`);
    else if (!answerIn(target)) remark("The model ended without a word.");
    return routing;
  } catch (error) {
    remark(signal.aborted ? "Stopped." : "Broken off.");
    throw error;
  }
}

// What the model has written so far, without its reasoning or the prompt.
export const answerIn = (target) => [...target.querySelectorAll(".answer [data-tier]")].map((run) => run.textContent).join("");
