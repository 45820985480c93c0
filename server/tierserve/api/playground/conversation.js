// Answers on a budget: the turns of a chat, or one continuation of the prompt.

import { byId, element, labelOf, rounded, sized, tinted, verdict } from "./dom.js";
import { answerIn, writeReply } from "./reply.js";
import { isChat, promptRequest, requestFor } from "./settings.js";
import { tierMix } from "./tiers.js";

const [turns, message] = [byId("turns"), byId("message")];
let history = [];

export function clearConversation() {
  history = [];
  turns.replaceChildren();
}

// Keeps the newest text in view, unless the reader has scrolled away from it.
function keepingUp(grow) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  grow();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function tally(mix, time) {
  const shares = element("div", "stack for-several", ...mix.map(({ tier, share }) => sized(tinted(element("div"), tier), share)));
  const counts = mix.map(({ tier, tokens }) =>
    tinted(element("li", "", element("span", "for-several", `${tier.name}: `), `${rounded(tokens)} ${tokens === 1 ? "token" : "tokens"}`), tier),
  );
  return element("div", "tally", shares, element("ul", "legend", ...counts), time);
}

async function answer(turn, request, budget, tiers, signal) {
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  const body = { ...request.body, latency_budget_ms: budget };
  const { segments, elapsed_ms, budget_met } = await writeReply(turn, { ...request, body }, tiers, signal, keepingUp);
  const time = element("p", budget_met ? "kept" : "missed", `${rounded(elapsed_ms)} of ${rounded(budget)} ms`);
  keepingUp(() => turn.append(tally(tierMix(tiers, segments), time)));
  const times = ` ${rounded(elapsed_ms)} ms of the ${rounded(budget)} allowed.`;
  return [verdict(budget_met, budget_met ? "Budget kept:" : "Budget missed:"), times];
}

async function chat({ tiers, context }, budget, signal) {
  const said = { role: "user", content: message.value };
  if (!said.content.trim()) throw new Error(`Type something in ${labelOf(message)} first.`);
  const advice = history.length ? "Press “New chat”." : `Shorten ${labelOf(message)}.`;
  const request = await requestFor({ messages: [...history, said] }, context, advice, signal);
  const [own, asked, turn] = [history, element("li", "user", said.content), element("li", "assistant")];
  const remember = () => own.push(said, { role: "assistant", content: answerIn(turn) });
  turns.append(asked);
  message.value = "";
  try {
    const words = await answer(turn, request, budget, tiers, signal);
    remember();
    return words;
  } catch (error) {
    // The model is sent what the page shows: part of an answer stays, and a message with none goes back to its field.
    if (answerIn(turn)) {
      remember();
    } else {
      asked.remove();
      turn.remove();
      message.value ||= said.content;
    }
    throw error;
  }
}

export async function converse(server, budget, signal) {
  if (isChat()) return chat(server, budget, signal);
  const request = await promptRequest(server.context, signal);
  clearConversation();
  return answer(element("li", "assistant"), request, budget, server.tiers, signal);
}
