// A table whose rows open. Nothing that has the focus is ever removed by its own action.

const FIRST_ROWS = 8;

/**
 * @typedef {object} Row
 * @property {string} name
 * @property {string} [tag] A few words after the name.
 * @property {?() => HTMLElement} [detail] What the row opens to.
 * @property {Element} [bar]
 * @property {(string | Node)[]} cells
 */

/** The name and the detail of a row for one block. @param {number} site */
const siteRow = (site) => ({ name: report.sites[site].name, detail: hasStack(site) ? () => stackOf(site) : null });

class Table {
    /** @type {?HTMLButtonElement} */
    more = null;

    /**
     * The last column is dropped on a narrow screen.
     * @param {string[]} headings
     * @param {Row[]} rows
     * @param {number} shown How many rows show at first.
     */
    constructor(headings, rows, shown = FIRST_ROWS) {
        /** @type {(tag: string, cells: (string | Node)[]) => HTMLElement[]} */
        const cells = (tag, cells) =>
            cells.map((cell, i) => element(tag, { className: i === cells.length - 1 ? "optional" : "" }, cell));
        this.shown = shown;
        // Each row is a body of its own, so that what it opens to hides with it.
        this.bodies = rows.map((row, i) => {
            const line = element("tr", {}, element("td", {}, rowName(row), row.bar), ...cells("td", row.cells));
            return element("tbody", { hidden: i >= shown }, line);
        });
        if (rows.length > shown) this.more = button("", () => this.showAll(this.bodies[shown].hidden), "link more");
        this.showAll(false);
        const head = element("thead", {}, element("tr", {}, ...cells("th", headings)));
        // Streams are often addresses, which differ only at the end.
        const longest = Math.max(0, ...this.bodies.map((body) => body.rows[0].lastChild.textContent.length));
        if (longest > 10) head.rows[0].lastChild.style.width = `${Math.min(longest, 20) + 3}ch`;
        this.element = element("div", {}, element("table", {}, head, ...this.bodies), this.more);
    }

    /** @param {boolean} isAll */
    showAll(isAll) {
        if (!this.more) return;
        for (const body of this.bodies.slice(this.shown)) body.hidden = !isAll;
        this.more.textContent = isAll ? "Show fewer rows" : `Show all ${formatCount(this.bodies.length)} rows`;
    }

    /** Marks a row, opens it and gives it the focus. @param {number} index */
    reveal(index) {
        if (index >= this.shown) this.showAll(true);
        this.bodies.forEach((body, i) => body.classList.toggle("chosen", i === index));
        const name = /** @type {HTMLElement} */ (this.bodies[index].querySelector(".name"));
        if (name.ariaExpanded === "false") name.click();
        name.focus({ preventScroll: true });
        this.bodies[index].scrollIntoView({ block: "nearest" });
    }
}

/** @param {Row} row */
function rowName({ name, tag, detail }) {
    const text = element("span", { title: name }, name, tag && element("small", {}, ` ${tag}`));
    if (!detail) return element("span", { className: "name", tabIndex: -1 }, text);
    const made = button(text, toggle, "name");
    made.ariaExpanded = "false";
    function toggle() {
        const line = made.closest("tr");
        const colSpan = [...line.cells].filter((cell) => cell.checkVisibility?.() !== false).length;
        if (line.nextSibling) line.nextSibling.remove();
        else line.after(element("tr", {}, element("td", { colSpan, className: "detail" }, detail())));
        made.ariaExpanded = String(line.nextSibling !== null);
    }
    return made;
}
