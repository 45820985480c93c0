// Every tier's answer, side by side.

import { fetchAnswer } from "./answer.js";
import { byId, element, rounded, sized, tinted } from "./dom.js";
import { leadIn, promptBody } from "./prompt.js";
import { countTokens, forecastMs, isLadder } from "./tiers.js";

function card(tier, ladder) {
  const size = tier.parameters.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  const facts = `${size} parameters` + (tier.loss === null ? "" : ` · loss ${tier.loss.toFixed(3)}`);
  const text = element("p", "text");
  text.dataset.empty = "Its answer will appear here.";
  const [speed, meter] = [element("p", "speed"), element("div", "meter")];
  const lines = ladder ? [tier.model.split("/").at(-1), `${facts} · ${tier.dtype}`] : [facts];
  const heading = element("h3", "", tier.name, ...lines.map((line) => element("small", "", line)));
  const root = element("li", "", heading, text, speed, meter);
  return { tier, root: tinted(root, tier), text, speed, meter };
}

export function showCards(tiers) {
  const cards = tiers.map((tier) => card(tier, isLadder(tiers)));
  byId("cards").replaceChildren(...cards.map(({ root }) => root));
  return cards;
}

// One tier at a time: in shared steps, all would move at the pace of the widest.
export async function compare(tiers, signal) {
  const body = promptBody();
  const cards = showCards(tiers);
  const expectedMs = forecastMs(tiers.at(-1), body.max_tokens);
  const timed = [];
  for (const { tier, text, speed, meter } of cards) {
    text.append(leadIn(body.prompt));
    // The salt keeps a tier from gaining on a prompt that an earlier run left in the cache.
    const own = { ...body, tier: tier.name, cache_salt: `${body.seed} ${tier.name}` };
    const { segments, elapsed_ms } = await fetchAnswer(own, expectedMs, signal, (piece) => text.append(piece));
    const rate = (1000 * countTokens(segments)) / Math.max(elapsed_ms, 0.1);
    speed.append(element("b", "", rounded(rate)), ` tokens/s · ${rounded(elapsed_ms)} ms`);
    timed.push({ rate, meter });
    const fastest = Math.max(...timed.map((each) => each.rate)) || 1;
    for (const each of timed) sized(each.meter, each.rate / fastest);
  }
  return ["Every tier has answered."];
}
