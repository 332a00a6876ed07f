// The sums: what was live at the peak, what was never freed, and what pins free memory.

/** @type {(section: HTMLElement, title: string, breakdown: Breakdown, ifEmpty: string) => void} */
function showBreakdown(section, title, breakdown, ifEmpty) {
    const { bytes, blocks, by_site, by_size } = breakdown;
    const tabs = element("span", { className: "joined" });
    const holder = element("div", {});
    section.append(
        element("div", { className: "heading" }, element("h2", {}, title), tabs),
        element("p", { className: "lead" }, blocks ? `${formatBytes(bytes)} in ${counted(blocks, "block")}` : ifEmpty),
        holder,
    );
    const views = Object.entries({ Site: by_site, Size: by_size });
    for (const [label, groups] of views.filter(([, groups]) => groups.length)) {
        const longest = Math.max(...groups.map((group) => group.bytes));
        const rows = groups.map((group) => ({
            name: group.name,
            tag: group.stacks > 1 ? counted(group.stacks, "stack") : "",
            detail: group.paths.some(({ site }) => hasStack(site)) ? () => stacksOf(group) : null,
            bar: bar(group.bytes, longest, "live"),
            cells: [formatBytes(group.bytes), formatCount(group.blocks), formatShare(group.bytes, bytes)],
        }));
        // Sizes are in order of size, so the first few would not be the ones that matter.
        const shown = groups === by_size ? rows.length : FIRST_ROWS;
        const tab = button(label, () => {
            for (const other of tabs.children) other.setAttribute("aria-pressed", String(other === tab));
            holder.replaceChildren(new Table([label, "Live", "Blocks", "Share"], rows, shown).element);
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
    const see = () => moment.visit(at);
    const lead = element(
        "p",
        { className: "lead" },
        `A ${unit} cannot go back while any block in it is live. `,
        `That keeps ${formatBytes(total_bytes)} of free memory held`,
        ...(report.is_still ? [] : [" ", button(`after operation ${formatCount(at)}`, see, "link")]),
        ".",
    );
    const rows = pinning.rows.map(({ size, pinned_bytes, born, site }) => ({
        ...siteRow(site),
        bar: bar(pinned_bytes, longest, "free"),
        cells: [formatBytes(pinned_bytes), formatBytes(size), formatBirth(born)],
    }));
    const headings = ["Allocation", "Pins", "Size", "Made at"];
    return element("div", {}, element("h3", {}, capitalised(name)), lead, new Table(headings, rows).element);
}
