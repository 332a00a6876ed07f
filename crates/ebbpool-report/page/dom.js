// Builds elements, and the tooltip. Strings become text nodes here: nothing is ever parsed as HTML.

/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);

/**
 * @param {string} tag
 * @param {object} properties
 * @param {...(Node | string | null | false)} children Null and false are left out.
 * @returns {any}
 */
function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
    return made;
}

/**
 * Replaces what is in `holder`. If the focus was in there, it goes to the control of the chosen moment.
 * @type {(holder: HTMLElement, ...children: (Node | null | false)[]) => void}
 */
function replaceKeepingFocus(holder, ...children) {
    if (holder.contains(document.activeElement)) byId("slider").focus({ preventScroll: true });
    holder.replaceChildren(.../** @type {Node[]} */ (children.filter(Boolean)));
}

/** @type {(label: Node | string, onclick: () => void, className?: string) => HTMLButtonElement} */
const button = (label, onclick, className = "") => element("button", { type: "button", className, onclick }, label);

/**
 * @param {string} colour A variable of the style sheet, without its dashes.
 * @param {string} shape
 */
function swatch(colour, shape = "box") {
    const made = element("span", { className: `swatch ${shape}` });
    made.style.setProperty("--colour", `var(--${colour})`);
    return made;
}

/** @type {(part: number, whole: number, colour: string) => HTMLElement} */
function bar(part, whole, colour) {
    const fill = element("div", {});
    fill.style.width = part ? `max(2px, ${(100 * part) / whole}%)` : "0";
    fill.style.setProperty("--colour", `var(--${colour})`);
    return element("div", { className: "bar" }, fill);
}

/** @typedef {[label: string, value: ?string, swatch?: HTMLElement]} Fact One with no value is left out. */

/** @type {(facts: Fact[]) => HTMLElement[][]} */
const terms = (facts) =>
    facts
        .filter(([, value]) => value)
        .map(([label, value, mark]) => [element("dt", {}, mark, label), element("dd", {}, value)]);

/** @type {(list: HTMLElement, facts: Fact[]) => void} */
const showFigures = (list, facts) => list.replaceChildren(...terms(facts).map((pair) => element("div", {}, ...pair)));

/** @type {(pointer: {clientX: number, clientY: number}, heading: string, facts: Fact[]) => void} */
function showTooltip({ clientX, clientY }, heading, facts) {
    const tooltip = byId("tooltip");
    tooltip.replaceChildren(element("h3", {}, heading), element("dl", {}, ...terms(facts).flat()));
    tooltip.hidden = false;
    // A scroll that was made to show its subject is reported only later.
    const shownAt = scrollY;
    onscroll = () => scrollY === shownAt || hideTooltip();
    const { clientWidth, clientHeight } = document.documentElement;
    const place = (at, size, room) => Math.max(8, at + 16 + size < room ? at + 14 : at - 14 - size);
    const x = place(clientX, tooltip.offsetWidth, clientWidth);
    const y = place(clientY, tooltip.offsetHeight, clientHeight);
    tooltip.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px)`;
}

function hideTooltip() {
    byId("tooltip").hidden = true;
}
