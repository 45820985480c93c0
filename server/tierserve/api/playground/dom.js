// Small helpers for the page. Strings only ever become text nodes, so no output of a model can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function sized(target, size) {
  target.style.setProperty("--size", size);
  return target;
}

export function tinted(target, tier) {
  target.style.setProperty("--tier", tier.colour);
  target.dataset.tier = tier.name;
  return target;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const verdict = (kept, words) => element("b", kept ? "kept" : "missed", words);

export const labelOf = (field) => `“${field.labels[0].firstChild.textContent.trim()}”`;

export function numberIn(field) {
  if (field.validity.valid) return field.valueAsNumber;
  const kind = field.step === "any" ? "a number" : "a whole number";
  const [min, max] = [field.min, field.max].map((end) => rounded(Number(end)));
  throw new Error(`${labelOf(field)} must be ${kind} from ${min} to ${max}.`);
}
