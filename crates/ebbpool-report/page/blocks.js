// The blocks of the chosen moment: the largest, and at a failure those that split free memory.

const LARGEST_ROWS = 20;

/** @typedef {{size: number, site: number, stream: number, born?: number}} Block */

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
    /** @type {Block[]} */
    blocks = [];

    /** @param {Moment} moment */
    constructor(moment) {
        this.moment = moment;
        moment.addEventListener("change", () => this.show());
    }

    /** @param {Block} [chosen] One of a map, which is shown open even if it is not among the largest. */
    show(chosen) {
        const { has_all } = report.blocks;
        const at = has_all ? this.moment.at : report.listed[nearest(report.listed, this.moment.at)];
        const live = blocksAt(at);
        const blocks = live.slice(0, LARGEST_ROWS);
        /** @param {Block} block */
        const isLike = (block) => ["size", "site", "stream"].every((key) => block[key] === chosen[key]);
        // A map does not tell alike blocks apart, so a row stands for the chosen one only if no other could.
        const alike = chosen ? live.filter(isLike) : [];
        const known = alike.length === 1 ? alike[0] : chosen;
        if (chosen && !blocks.includes(known)) blocks.unshift(known);
        const rows = blocks.map((block) => ({
            ...siteRow(block.site),
            tag: block === known ? "chosen in the map" : "",
            bar: bar(block.size, Math.max(block.size, live[0]?.size ?? 0), "live"),
            cells: [formatBytes(block.size), block.born ? formatBirth(block.born) : "", report.streams[block.stream]],
        }));
        const table = new Table(["Block", "Size", "Made at", "Stream"], rows);
        const total = live.reduce((sum, block) => sum + block.size, 0);
        const lead = has_all
            ? `${formatBytes(total)} was live, in ${counted(live.length, "block")}.`
            : `After operation ${formatCount(at)}${at === this.moment.at ? "" : ", the nearest that the page keeps"}.`;
        replaceKeepingFocus(
            byId("largest"),
            element("h3", {}, "The largest blocks"),
            element("p", { className: "lead" }, lead),
            rows.length > 0 && table.element,
        );
        if (chosen) table.reveal(blocks.indexOf(known));
    }
}

/** @param {Split[]} splits */
function showSplits(splits) {
    const rows = splits.map(({ site, size, free_bytes, stream }) => ({
        ...siteRow(site),
        bar: bar(free_bytes, splits[0].free_bytes, "free"),
        cells: [formatBytes(size), formatBytes(free_bytes), report.streams[stream]],
    }));
    replaceKeepingFocus(
        byId("splits"),
        element("h3", {}, swatch("failure", "down"), "Blocks that split free memory"),
        element("p", { className: "lead" }, "Each is marked in the map, and kept the free memory beside it in pieces."),
        new Table(["Block", "Size", "Free beside it", "Stream"], rows).element,
    );
    byId("splits").hidden = !splits.length;
}
