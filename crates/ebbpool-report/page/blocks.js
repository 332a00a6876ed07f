// The blocks of the chosen moment: the largest, and at a failure those that split free memory.

const LARGEST_ROWS = 20;

/** The position after each block's allocation. */
const births = report.blocks.born.reduce((all, gap) => (all.push((all.at(-1) ?? 0) + gap), all), []);

/** Those that the page knows to be live at a position, largest first. @type {(at: number) => Block[]} */
function blocksAt(at) {
    const { life, size, site, stream } = report.blocks;
    const live = [];
    for (let i = 0; births[i] <= at; i++) {
        if (!life[i] || at < births[i] + life[i]) live.push(i);
    }
    live.sort((a, b) => size[b] - size[a]);
    return live.map((i) => ({ size: size[i], site: site[i], stream: stream[i], born: births[i] }));
}

/** @param {number} born */
const formatBirth = (born) => (born <= report.earlier ? "earlier" : formatCount(born));

class LargestBlocks {
    /** @param {Moment} moment */
    constructor(moment) {
        this.moment = moment;
        moment.addEventListener("change", () => this.show());
    }

    /** Goes to the moment that the maps show, since their block may be live at no other. @param {Block} block */
    open(block) {
        const { moment } = this;
        if (moment.at !== moment.mapped) moment.choose(moment.mapped);
        this.show(block);
    }

    /** @param {Block} [chosen] It is shown open, even if it is not among the largest. */
    show(chosen) {
        const { has_all } = report.blocks;
        const at = has_all ? this.moment.at : report.listed[nearest(report.listed, this.moment.at)];
        const live = blocksAt(at);
        const blocks = live.slice(0, LARGEST_ROWS);
        const isChosen = (/** @type {Block} */ block) => block.born === chosen?.born;
        if (chosen && !blocks.some(isChosen)) blocks.unshift(chosen);
        const rows = blocks.map((block) => ({
            ...siteRow(block.site),
            tag: isChosen(block) ? "chosen in the map" : "",
            bar: bar(block.size, Math.max(block.size, live[0]?.size ?? 0), "live"),
            cells: [formatBytes(block.size), formatBirth(block.born), report.streams[block.stream]],
        }));
        const table = new Table(["Block", "Size", "Made at", "Stream"], rows);
        const total = live.reduce((sum, block) => sum + block.size, 0);
        const lead = has_all
            ? `${formatBytes(total)} was live, in ${counted(live.length, "block")}.`
            : this.moment.caption(at);
        replaceKeepingFocus(
            byId("largest"),
            element("h3", {}, "The largest blocks"),
            element("p", { className: "lead" }, lead),
            rows.length > 0 && table.element,
        );
        if (chosen) table.reveal(blocks.findIndex(isChosen));
    }
}

/** @type {(map: AddressMap, moment: Moment) => void} */
function showSplits(map, { at, failure }) {
    const splits = map.splits[at] ?? [];
    const isUnknown = Boolean(failure) && !map.is_replay && !(at in map.splits);
    const lead = isUnknown
        ? "Not known for this failure: the page has them for the first few and the last."
        : "Each is marked in the map, and kept the free memory beside it in pieces.";
    const rows = splits.map(({ site, size, free_bytes, stream }) => ({
        ...siteRow(site),
        bar: bar(free_bytes, splits[0].free_bytes, "free"),
        cells: [formatBytes(size), formatBytes(free_bytes), report.streams[stream]],
    }));
    replaceKeepingFocus(
        byId("splits"),
        element("h3", {}, swatch("failure", "down"), "Blocks that split free memory"),
        element("p", { className: "lead" }, lead),
        rows.length > 0 && new Table(["Block", "Size", "Free beside it", "Stream"], rows).element,
    );
    byId("splits").hidden = !splits.length && !isUnknown;
}
