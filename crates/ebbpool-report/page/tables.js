// The tables: what was live at the peak, what was never freed, and what pins free memory.

const FIRST_ROWS = 8;

/**
 * @typedef {object} Row
 * @property {string} name
 * @property {?number} site If it has one, the row opens to show its call stack.
 * @property {HTMLElement} bar
 * @property {string[]} cells
 */

/**
 * The last column is dropped on a narrow screen.
 * @param {string[]} headings
 * @param {Row[]} rows
 * @param {number} shown How many rows show at first.
 */
function table(headings, rows, shown = FIRST_ROWS) {
    /** @type {(tag: string, texts: string[]) => HTMLElement[]} */
    const cells = (tag, texts) =>
        texts.map((text, i) => element(tag, { className: i === texts.length - 1 ? "optional" : "" }, text));
    const lines = rows.map((row) => {
        const first = element("td", {}, rowName(row, headings.length), row.bar);
        return element("tr", {}, first, ...cells("td", row.cells));
    });
    const body = element("tbody", {}, ...lines.slice(0, shown));
    const showAll = () => {
        body.append(...lines.slice(shown));
        more.remove();
    };
    const more = rows.length > shown && button(`Show all ${formatCount(rows.length)} rows`, showAll, "link more");
    const head = element("thead", {}, element("tr", {}, ...cells("th", headings)));
    return element("div", {}, element("table", {}, head, body), more);
}

/** @type {(row: Row, columns: number) => HTMLElement} */
function rowName({ name, site }, columns) {
    const frames = report.sites[site]?.frames ?? [];
    const text = element("span", { title: name }, name);
    // A label is its own one frame.
    if (frames.every((frame) => report.frames[frame] === name)) return element("span", { className: "name" }, text);
    /** @type {?HTMLElement} */
    let stack = null;
    const toggle = () => {
        if (stack) {
            stack.remove();
            stack = null;
        } else {
            const list = element("ol", {});
            for (const frame of frames) list.append(element("li", {}, report.frames[frame]));
            const box = element("div", { className: "stack" }, "Innermost call first:", list);
            const colSpan = made.closest("tr").lastElementChild.checkVisibility?.() === false ? columns - 1 : columns;
            stack = element("tr", {}, element("td", { colSpan }, box));
            made.closest("tr").after(stack);
        }
        made.setAttribute("aria-expanded", String(stack !== null));
    };
    const made = button(text, toggle, "name");
    made.setAttribute("aria-expanded", "false");
    return made;
}

/** @type {(section: HTMLElement, title: string, breakdown: Breakdown, ifEmpty: string) => void} */
function showBreakdown(section, title, breakdown, ifEmpty) {
    const { bytes, blocks, by_site, by_stream, by_size } = breakdown;
    const tabs = element("span", { className: "joined" });
    const holder = element("div", {});
    section.append(
        element("div", { className: "heading" }, element("h2", {}, title), tabs),
        element("p", { className: "lead" }, blocks ? `${formatBytes(bytes)} in ${counted(blocks, "block")}` : ifEmpty),
        holder,
    );
    const views = Object.entries({ Site: by_site, Size: by_size, Stream: by_stream });
    for (const [label, groups] of views.filter(([, groups]) => groups.length)) {
        const longest = Math.max(...groups.map((group) => group.bytes));
        const rows = groups.map((group) => ({
            name: group.name,
            site: group.site,
            bar: bar(group.bytes, longest, "live"),
            cells: [formatBytes(group.bytes), formatCount(group.blocks), formatShare(group.bytes, bytes)],
        }));
        // Sizes are in order of size, so the first few would not be the ones that matter.
        const shown = groups === by_size ? rows.length : FIRST_ROWS;
        const tab = button(label, () => {
            for (const other of tabs.children) other.setAttribute("aria-pressed", String(other === tab));
            holder.replaceChildren(table([label, "Live", "Blocks", "Share"], rows, shown));
        });
        tabs.append(tab);
    }
    tabs.firstChild?.click();
}

/** The tables' bars share one scale. @type {(maps: AddressMap[], moment: Moment) => void} */
function showPinning(maps, moment) {
    const pinned = maps.filter((map) => map.pinning?.rows.length);
    const longest = Math.max(...pinned.map((map) => map.pinning.rows[0].pinned_bytes));
    byId("pinning").hidden = !pinned.length;
    byId("pinning-tables").append(...pinned.map((map) => pinningTable(map, longest, moment)));
}

/** @type {(map: AddressMap, longest: number, moment: Moment) => HTMLElement} */
function pinningTable({ name, pinning }, longest, moment) {
    const { at, unit, total_bytes } = pinning;
    const see = () => {
        moment.choose(at);
        byId("addresses").scrollIntoView({ block: "nearest" });
    };
    const lead = element(
        "p",
        { className: "lead" },
        `A ${unit} cannot go back while any block in it is live. `,
        `That keeps ${formatBytes(total_bytes)} of free memory held`,
        ...(report.is_still ? [] : [" ", button(`after operation ${formatCount(at)}`, see, "link")]),
        ".",
    );
    const rows = pinning.rows.map(({ size, pinned_bytes, born, site, stream }) => ({
        name: report.sites[site]?.name ?? `A block on stream ${report.streams[stream] ?? "unknown"}`,
        site,
        bar: bar(pinned_bytes, longest, "free"),
        cells: [formatBytes(pinned_bytes), formatBytes(size), born <= report.earlier ? "earlier" : formatCount(born)],
    }));
    const headings = ["Allocation", "Pins", "Size", "Made at"];
    return element("div", {}, element("h3", {}, capitalised(name)), lead, table(headings, rows));
}
