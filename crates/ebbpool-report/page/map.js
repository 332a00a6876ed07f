// Draws the address maps. An axis is wrapped into rows, and a row is as many bytes in every map.

const ROW_PITCH = 15;
const ROW_HEIGHT = 12;
const MOST_ROWS = 20;
/** However small a live block is, it is drawn this many pixels wide: it can pin a lot. */
const LEAST_LIVE_WIDTH = 2;
/** How far the mark on a block that splits free memory reaches from its corner. The first row leaves room for it. */
const MARK_SIDE = 6;

class MapView {
    /** Of the moment that it shows. */
    index = -1;
    /** @type {Stretch[]} */
    ranges = [];
    /** The blocks that split free memory. @type {Stretch[]} */
    marked = [];
    /** The range under the pointer, or the one that the keys have reached. @type {Stretch | undefined} */
    hovered;

    /**
     * @param {AddressMap} map
     * @param {number} rowBytes
     * @param {Moment} moment
     * @param {(block: Block) => void} choose Gets a block that is clicked.
     */
    constructor(map, rowBytes, moment, choose) {
        this.map = map;
        this.rowBytes = rowBytes;
        this.choose = choose;
        this.rows = Math.ceil(map.length / rowBytes);
        this.gapName = map.knows_held ? "Unmapped" : "Free or unmapped";
        this.totals = element("dl", { className: "figures" });
        const ariaLabel = `Address map: ${map.name}. The arrow keys go from block to block, and Enter shows its stack.`;
        this.canvas = element("canvas", { role: "application", ariaLabel, tabIndex: 0 });
        this.canvas.style.height = `${MARK_SIDE + this.rows * ROW_PITCH}px`;
        const heading = element("h3", {}, capitalised(map.name));
        byId("maps").append(element("div", { className: "map" }, heading, this.totals, this.canvas));

        this.redraw = keepDrawn(this.canvas, (pen, _width, _height, density) => this.draw(pen, density));
        this.canvas.onpointermove = (event) => this.hover(event);
        this.canvas.onclick = (event) => {
            this.hover(event);
            this.open();
        };
        this.canvas.onkeydown = (event) => this.key(event);
        this.canvas.onpointerleave = () => this.leave();
        this.canvas.onblur = hideTooltip;
        moment.addEventListener("change", () => this.show(moment));
    }

    /** The bytes in one CSS pixel. */
    get perPixel() {
        return this.rowBytes / this.canvas.getBoundingClientRect().width;
    }

    /** Where a range starts on the canvas, in CSS pixels. @param {Stretch} range */
    corner({ offset }) {
        return [(offset % this.rowBytes) / this.perPixel, MARK_SIDE + Math.floor(offset / this.rowBytes) * ROW_PITCH];
    }

    /** @param {Moment} moment */
    show(moment) {
        const { map } = this;
        const index = nearest(map.moments, moment.mapped);
        if (index === this.index) return;
        this.index = index;
        this.marked = (map.splits[moment.mapped] ?? []).map(rangeOfSplit);
        this.ranges = rangesAt(map, index);
        const { live, gaps, largestGap } = totalsOf(this.ranges);
        const { free, pending, largest_free, private: inPools } = map.totals[index];
        const hasPools = map.totals.some((totals) => totals.private);
        /** @type {Fact[]} */
        const rest = map.knows_held
            ? [
                  ["Free", formatBytes(free), swatch("free")],
                  ["Pending", formatBytes(pending), swatch("pending")],
                  ["Free in private pools", hasPools ? formatBytes(inPools) : null, swatch("private")],
                  [this.gapName, formatBytes(gaps), swatch("unmapped")],
                  ["Largest free run", formatBytes(largest_free)],
              ]
            : [
                  [this.gapName, formatBytes(Math.max(0, map.length - live)), swatch("unmapped")],
                  ["Largest gap drawn", formatBytes(largestGap)],
              ];
        showFigures(this.totals, [["Live", formatBytes(live), swatch("live")], ...rest]);
        this.leave();
    }

    leave() {
        if (this.hovered) hideTooltip();
        this.hovered = undefined;
        this.redraw();
    }

    /** @param {MouseEvent} event */
    hover(event) {
        const [x, y] = pointOn(this.canvas, event);
        const offset = Math.floor(Math.max(0, y - MARK_SIDE) / ROW_PITCH) * this.rowBytes + x * this.perPixel;
        const distance = (/** @type {Stretch} */ range) => {
            const [left, top] = this.corner(range);
            return Math.max(Math.abs(x - left), Math.abs(y - top));
        };
        const marks = this.marked.filter((range) => distance(range) <= MARK_SIDE);
        const range =
            marks.sort((a, b) => distance(a) - distance(b))[0] ??
            rangeUnder(this.ranges, offset, (LEAST_LIVE_WIDTH + 1) * this.perPixel);
        if (range) this.describe(range, event);
        else this.leave();
    }

    /** @param {KeyboardEvent} event */
    key(event) {
        const isMarked = (/** @type {Block} */ block) => this.marked.some(({ largest }) => largest.born === block.born);
        const live = [...this.marked, ...this.ranges.filter(({ largest }) => largest && !isMarked(largest))];
        live.sort((a, b) => a.offset - b.offset);
        const here = live.indexOf(this.hovered);
        const from = this.hovered?.offset ?? -Infinity;
        const after = (/** @type {number} */ offset) => partitionPoint(live, (range) => range.offset < offset);
        const index = {
            ArrowRight: here < 0 ? after(from + 1) : here + 1,
            ArrowLeft: (here < 0 ? after(from) : here) - 1,
            ArrowDown: after(from + this.rowBytes),
            ArrowUp: after(from - this.rowBytes + 1) - 1,
            Home: 0,
            End: live.length,
        }[event.key];
        const opens = event.key === "Enter" || event.key === " ";
        if ((index === undefined && !opens) || !live.length || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        if (opens && this.hovered) return this.open();
        const range = live[clamp(index ?? 0, 0, live.length - 1)];
        this.describe(range, bringIntoView(this.canvas, ...this.corner(range)));
    }

    open() {
        if (this.hovered?.largest) this.choose(this.hovered.largest);
    }

    /** @param {Stretch} range @param {{clientX: number, clientY: number}} pointer */
    describe(range, pointer) {
        const { offset, bytes, live, blocks, largest } = range;
        const states = ["Live", "Free", "Pending: waits for a fence", "Many small ranges", "Free in a private pool"];
        const split = this.marked.find((marked) => marked.largest.born === largest?.born)?.largest;
        this.hovered = range;
        showTooltip(pointer, states[range.state] ?? this.gapName, [
            ["Address", addressOf(this.map, offset)],
            ["Size", formatBytes(bytes)],
            ["Live", live > 0 && live !== bytes ? formatBytes(live) : null],
            ["Blocks", blocks > 1 ? `${formatCount(blocks)}, the largest of ${formatBytes(largest.size)}` : null],
            ["Part of", blocks === 1 && largest.size > live ? `a block of ${formatBytes(largest.size)}` : null],
            ["Site", report.sites[largest?.site]?.name],
            ["Stream", report.streams[largest?.stream]],
            ["Splits", split && `${formatBytes(split.free_bytes)} of free memory`, swatch("failure", "down")],
        ]);
        this.redraw();
    }

    /** @param {CanvasRenderingContext2D} pen @param {number} density */
    draw(pen, density) {
        const { map, hovered } = this;
        const { width } = this.canvas;
        const perPixel = this.rowBytes / width;
        const height = Math.round(ROW_HEIGHT * density);
        /** @param {number} row */
        const top = (row) => Math.round((MARK_SIDE + row * ROW_PITCH) * density);
        pen.resetTransform();

        const strip = element("canvas", { width, height: this.rows });
        strip.getContext("2d").putImageData(this.pixels(width), 0, 0);
        pen.imageSmoothingEnabled = false;
        for (let row = 0; row < this.rows; row++) pen.drawImage(strip, 0, row, width, 1, 0, top(row), width, height);

        /** @type {(offset: number, thickness: number) => void} */
        const cut = (offset, thickness) => {
            const pixel = Math.round(offset / perPixel);
            const x = pixel % width;
            if (x) pen.fillRect(x - thickness, top(Math.floor(pixel / width)), thickness, height);
        };
        // An edge is cut from the end of a range, and only from one that is wide enough to spare it.
        const spares = (range, pixels) => range?.bytes >= pixels * density * perPixel;
        const regionStarts = new Set(map.regions.map(({ offset }) => offset));
        pen.fillStyle = colourOf("card");
        for (const range of this.ranges) {
            const end = range.offset + range.bytes;
            const endsRegion = regionStarts.has(end) && spares(range, 6);
            pen.globalAlpha = endsRegion ? 1 : 0.4;
            if (endsRegion || spares(range, 4)) cut(end, Math.round((endsRegion ? 2 : 1) * density));
        }

        pen.globalAlpha = 1;
        const least = Math.round(LEAST_LIVE_WIDTH * density);
        /** Draws a block too small to see, and gives its middle and top. @param {number} offset */
        const sliver = (offset) => {
            const pixel = Math.floor(offset / perPixel);
            const [x, y] = [Math.min(pixel % width, width - least), top(Math.floor(pixel / width))];
            pen.fillRect(x, y, least, height);
            return [x + least / 2, y];
        };
        pen.fillStyle = colourOf("live");
        for (const { offset, live } of this.ranges) if (live && live < least * perPixel) sliver(offset);
        pen.fillStyle = colourOf("failure");
        for (const { offset } of this.marked) {
            const [[x, y], side] = [sliver(offset), MARK_SIDE * density];
            const middle = clamp(x, side, width - side);
            polygon(pen, [middle - side, y - side], [middle + side, y - side], [x, y + side]);
        }

        if (!hovered) return;
        const first = Math.floor(hovered.offset / perPixel);
        const end = Math.max(first + least, Math.ceil((hovered.offset + hovered.bytes) / perPixel));
        pen.globalAlpha = 0.3;
        pen.fillStyle = colourOf("ink");
        for (let row = Math.floor(first / width); row * width < end; row++) {
            pen.fillRect(first - row * width, top(row), end - first, height);
        }
    }

    /** One pixel high for each row. A pixel mixes the colours of what it covers. @param {number} width */
    pixels(width) {
        const perPixel = this.rowBytes / width;
        const count = width * this.rows;
        const names = ["live", "free", "pending", "private", "unmapped"];
        const layers = names.map(() => new Float32Array(count));
        const [live, free, pending, inPool, gap] = layers;
        const rests = [live, free, pending, this.map.knows_held ? free : gap, inPool, gap];
        /** @type {(shares: Float32Array, from: number, to: number) => void} */
        const cover = (shares, from, to) => {
            const [start, end] = [from / perPixel, to / perPixel];
            for (let i = Math.floor(start); i < end; i++) shares[i] += Math.min(end, i + 1) - Math.max(start, i);
        };
        // Where the live bytes of a mixed range lie is not known, so they are drawn at its start.
        for (const range of this.ranges) {
            cover(live, range.offset, range.offset + range.live);
            cover(rests[range.state], range.offset + range.live, range.offset + range.bytes);
        }

        const colours = names.map((name) => colourOf(name).match(/\w\w/g).map((hex) => parseInt(hex, 16)));
        const image = new ImageData(width, this.rows);
        for (let i = 0; i < count; i++) {
            const whole = layers.reduce((sum, layer) => sum + layer[i], 0);
            if (!whole) continue;
            for (let c = 0; c < 3; c++) {
                image.data[4 * i + c] = layers.reduce((sum, layer, k) => sum + layer[i] * colours[k][c], 0) / whole;
            }
            image.data[4 * i + 3] = 255;
        }
        return image;
    }
}

/** @type {(maps: AddressMap[], moment: Moment, choose: (block: Block) => void) => void} */
function showMaps(maps, moment, choose) {
    const least = Math.max(...maps.map(({ length }) => length), MOST_ROWS) / MOST_ROWS;
    const power = 2 ** Math.floor(Math.log2(least));
    const rowBytes = power * [1, 1.5, 2].find((factor) => power * factor >= least);
    for (const map of maps) new MapView(map, rowBytes, moment, choose);
    byId("map-scale").textContent = [
        `Each row is ${formatRoundBytes(rowBytes)} of addresses. Long stretches with nothing to draw are left out.`,
        maps.some((map) => map.is_replay) ? "ebbpool can join free runs by moving their pages." : "",
        "Click a block, or use the arrow keys and Enter, to see its stack.",
    ].join(" ");
    const skipsSome = !report.is_still && moment.stops.length <= report.ops - report.earlier;
    moment.addEventListener("change", () => {
        if (skipsSome) byId("map-moment").replaceChildren(moment.caption(moment.mapped));
        showSplits(maps[0], moment);
    });
}
