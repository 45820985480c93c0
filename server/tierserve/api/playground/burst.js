// A short, bounded burst. A browser opens only six connections to a server, so each wave is one request of many prompts.

import { fetchJson } from "./api.js";
import { drawWaves } from "./chart.js";
import { pause, verdict } from "./dom.js";
import { forecastMs, tierMix } from "./tiers.js";

const LARGEST_WAVE = 128;
const MOST_RISING_WAVES = 10;
const LONGEST_RISE_MS = 10_000;
const SHORTEST_BUDGET_MS = 250; // any shorter, and a hiccup of the machine outweighs the choice of tier
const GAP_MS = 120; // between waves, for the chart to be drawn and seen

// Long prompts and short answers: on a small model, that is where the tiers' costs differ most.
function plan(tiers, context) {
  const top = tiers.at(-1);
  const output = Math.min(16, Math.max(4, Math.round(300 / top.tpot_ms)), context >> 1);
  const prompt = Math.min(top.tpot_ms < 3 ? 192 : 32, context - output);
  return { prompt, output, budgetMs: Math.round(Math.max(SHORTEST_BUDGET_MS, 3 * forecastMs(top, output))) };
}

// Random ids that every vocabulary has, so that the prefix cache spares the server nothing.
const randomPrompt = (length) => Array.from({ length }, () => 32 + Math.floor(208 * Math.random()));

async function sendWave(size, { prompt, output, budgetMs }, tiers, signal) {
  const prompts = Array.from({ length: size }, () => randomPrompt(prompt));
  const body = { prompt: prompts, max_tokens: output, temperature: 0, ignore_eos: true, latency_budget_ms: budgetMs };
  await pause(GAP_MS);
  const { choices } = await fetchJson("v1/completions", body, signal);
  const reports = choices.map((choice) => choice.routing);
  return {
    size,
    kept: reports.filter((report) => report.budget_met).length,
    slowestMs: Math.max(...reports.map((report) => report.elapsed_ms)),
    mix: tierMix(tiers, reports.flatMap((report) => report.segments)),
  };
}

// The next wave is larger by part of the room that the last one left: in time, and in tiers still to drop.
function nextSize({ size, slowestMs, mix }, { budgetMs }, tiers) {
  const parameters = mix.reduce((sum, { tier, share }) => sum + share * tier.parameters, 0);
  const room = (budgetMs / Math.max(slowestMs, 1)) * (parameters / tiers[0].parameters);
  return room < 1.35 ? size : Math.min(LARGEST_WAVE, Math.ceil(size * Math.min(2.5, room ** 0.24)));
}

export async function burst({ tiers, context }, signal) {
  const settings = plan(tiers, context);
  const waves = [];
  const send = async (size) => {
    waves.push(await sendWave(size, settings, tiers, signal));
    drawWaves(waves, settings.budgetMs);
    return waves.at(-1);
  };

  drawWaves(waves, settings.budgetMs);
  const turnBy = performance.now() + LONGEST_RISE_MS;
  for (let size = 1; waves.length < MOST_RISING_WAVES && performance.now() < turnBy; ) {
    const next = nextSize(await send(size), settings, tiers);
    if (next === size) break;
    size = next;
  }
  for (const { size } of [...waves].reverse()) await send(size);
  return describe(waves, tiers);
}

function describe(waves, tiers) {
  const total = (key) => waves.reduce((sum, wave) => sum + wave[key], 0);
  const top = tiers.at(-1).name;
  const atTop = ({ mix }) => Math.round(100 * (mix.find(({ tier }) => tier.name === top)?.share ?? 0));
  const [least, last] = [Math.min(...waves.map(atTop)), atTop(waves.at(-1))];
  const kept = verdict(total("kept") >= 0.95 * total("size"), `${total("kept")} of ${total("size")} budgets kept.`);
  if (tiers.length === 1) return [kept, ` The largest wave had ${Math.max(...waves.map((wave) => wave.size))} at once.`];
  return [kept, least === 100 ? ` The server never had to leave ${top}.` : ` Tokens at ${top} fell to ${least}%, and ended at ${last}%.`];
}
