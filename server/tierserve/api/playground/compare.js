// Every tier's answer, side by side.

import { byId, element, rounded, sized, tinted } from "./dom.js";
import { writeReply } from "./reply.js";
import { promptRequest } from "./settings.js";
import { countTokens, isLadder } from "./tiers.js";

function card(tier, tiers) {
  const size = tier.parameters.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  const facts = `${size} parameters` + (tier.loss === null ? "" : ` · loss ${tier.loss.toFixed(3)}`);
  const reply = element("div", "reply");
  reply.dataset.empty = "Its answer will appear here.";
  const [speed, meter] = [element("p", "speed"), element("div", "meter for-several")];
  const model = tier.model.split("/").at(-1);
  const lines = isLadder(tiers) ? [model, `${facts} · ${tier.dtype}`] : [facts];
  const heading = element("h3", "", tiers.length > 1 ? tier.name : model, ...lines.map((line) => element("small", "", line)));
  const root = element("li", "", heading, reply, speed, meter);
  return { tier, root: tinted(root, tier), reply, speed, meter };
}

export function showCards(tiers) {
  const cards = tiers.map((tier) => card(tier, tiers));
  byId("cards").replaceChildren(...cards.map(({ root }) => root));
  byId("loss").hidden = tiers.every((tier) => tier.loss === null);
  return cards;
}

// One tier at a time: in shared steps, all would move at the pace of the widest.
export async function compare({ tiers, context }, signal) {
  const request = await promptRequest(context, signal);
  const timed = [];
  for (const { tier, reply, speed, meter } of showCards(tiers)) {
    // The salt keeps a tier from gaining on a prompt that an earlier run left in the cache.
    const body = { ...request.body, tier: tier.name, cache_salt: `${request.body.seed} ${tier.name}` };
    const { segments, elapsed_ms } = await writeReply(reply, { ...request, body }, tiers, signal);
    const rate = (1000 * countTokens(segments)) / Math.max(elapsed_ms, 0.1);
    speed.append(element("b", "", rounded(rate)), ` tokens/s · ${rounded(elapsed_ms)} ms`);
    timed.push({ rate, meter });
    const fastest = Math.max(...timed.map((each) => each.rate)) || 1;
    for (const each of timed) sized(each.meter, each.rate / fastest);
  }
  return [tiers.length > 1 ? "Every tier has answered." : "The model has answered."];
}
