// What the panels need to know about the server's tiers.

import { fetchJson } from "./api.js";

const LAST_COLOUR = 4; // page.css has --tier-0 to --tier-4

function colour(index, count) {
  const place = count > 1 ? (LAST_COLOUR * index) / (count - 1) : LAST_COLOUR;
  const [below, above] = [Math.floor(place), Math.ceil(place)];
  return `color-mix(in oklab, var(--tier-${below}), var(--tier-${above}) ${100 * (place - below)}%)`;
}

// The server's reply, lowest tier first, with a colour for each. The times are its forecast under the present load.
export async function fetchTiers(signal) {
  const reply = await fetchJson("v1/tiers", undefined, signal);
  return { ...reply, tiers: reply.tiers.map((tier, index, all) => ({ ...tier, colour: colour(index, all.length) })) };
}

// In a ladder each tier is a model, or a precision, of its own.
export const isLadder = (tiers) => tiers.some(({ model, dtype }) => model !== tiers[0].model || dtype !== tiers[0].dtype);

export const forecastMs = (tier, tokens) => tier.ttft_ms + tier.tpot_ms * (tokens - 1);

export const countTokens = (segments) => segments.reduce((sum, segment) => sum + segment.tokens, 0);

// The tiers that wrote any of the segments, highest first, each with its number of tokens and its share of them.
export function tierMix(tiers, segments) {
  const total = countTokens(segments);
  return tiers
    .map((tier) => ({ tier, tokens: countTokens(segments.filter((segment) => segment.tier === tier.name)) }))
    .filter(({ tokens }) => tokens)
    .map((part) => ({ ...part, share: part.tokens / total }))
    .reverse();
}
