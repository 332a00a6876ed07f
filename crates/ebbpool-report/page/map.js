// Draws the address maps. An axis is wrapped into rows, and a row is as many bytes in every map.

const ROW_PITCH = 15;
const ROW_HEIGHT = 12;
const MOST_ROWS = 20;
/** However little of a pixel is live, it is drawn as this much: a small block can pin a lot. */
const LEAST_LIVE_SHARE = 0.75;

class MapView {
    /** @type {Stretch[]} */
    ranges = [];
    /** @type {Stretch | undefined} */
    hovered;

    /** @param {AddressMap} map @param {number} rowBytes @param {Moment} moment */
    constructor(map, rowBytes, moment) {
        this.map = map;
        this.rowBytes = rowBytes;
        this.rows = Math.ceil(map.length / rowBytes);
        this.gapName = map.knows_held ? "Unmapped" : "Free or unmapped";
        this.totals = element("dl", { className: "figures" });
        this.canvas = element("canvas", { role: "img", ariaLabel: `Address map: ${map.name}` });
        this.canvas.style.height = `${this.rows * ROW_PITCH}px`;
        const heading = element("h3", {}, capitalised(map.name));
        byId("maps").append(element("div", { className: "map" }, heading, this.totals, this.canvas));

        this.redraw = keepDrawn(this.canvas, (pen, _width, _height, density) => this.draw(pen, density));
        this.canvas.onpointermove = this.canvas.onclick = (event) => this.hover(event);
        this.canvas.onpointerleave = () => this.leave();
        moment.addEventListener("change", () => this.show(moment.at));
    }

    /** @param {number} at */
    show(at) {
        const { map } = this;
        const index = nearest(map.moments, at);
        this.ranges = rangesAt(map, index);
        const { live, gaps, largestGap } = totalsOf(this.ranges);
        const { free, pending, largest_free } = map.totals[index];
        /** @type {Fact[]} */
        const rest = map.knows_held
            ? [
                  ["Free", formatBytes(free), swatch("free")],
                  ["Pending", formatBytes(pending), swatch("pending")],
                  [this.gapName, formatBytes(gaps), swatch("unmapped")],
                  ["Largest free run", formatBytes(largest_free)],
              ]
            : [
                  [this.gapName, formatBytes(Math.max(0, map.length - live)), swatch("unmapped")],
                  ["Largest gap", formatBytes(largestGap)],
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
        const perPixel = this.rowBytes / this.canvas.getBoundingClientRect().width;
        const start = Math.floor(y / ROW_PITCH) * this.rowBytes + Math.floor(x) * perPixel;
        const range = rangeUnder(this.ranges, start, start + perPixel);
        if (!range) return this.leave();
        this.hovered = range;
        const state = ["Live", "Free", "Pending: waits for a fence", "Many small ranges", this.gapName][range.state];
        showTooltip(event, state, [
            ["Address", addressOf(this.map, range.offset)],
            ["Size", formatBytes(range.bytes)],
            ["Live", range.live > 0 && range.live !== range.bytes ? formatBytes(range.live) : null],
            ["Blocks", range.blocks > 1 ? formatCount(range.blocks) : null],
            ["Site", report.sites[range.site]?.name],
            ["Stream", report.streams[range.stream]],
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
        const top = (row) => Math.round(row * ROW_PITCH * density);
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

        if (!hovered) return;
        const first = Math.floor(hovered.offset / perPixel);
        const end = Math.ceil((hovered.offset + hovered.bytes) / perPixel);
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
        const [live, free, pending, gap] = Array.from({ length: 4 }, () => new Float32Array(count));
        const rests = [live, free, pending, this.map.knows_held ? free : gap, gap];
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

        const [ofLive, ofFree, ofPending, ofGap] = ["live", "free", "pending", "unmapped"].map((name) =>
            colourOf(name).match(/\w\w/g).map((hex) => parseInt(hex, 16)),
        );
        const image = new ImageData(width, this.rows);
        for (let i = 0; i < count; i++) {
            const rest = free[i] + pending[i] + gap[i];
            if (!rest && !live[i]) continue;
            const share = live[i] ? Math.max(LEAST_LIVE_SHARE, live[i] / (live[i] + rest)) : 0;
            for (let c = 0; c < 3; c++) {
                const other = rest && (free[i] * ofFree[c] + pending[i] * ofPending[c] + gap[i] * ofGap[c]) / rest;
                image.data[4 * i + c] = share * ofLive[c] + (1 - share) * other;
            }
            image.data[4 * i + 3] = 255;
        }
        return image;
    }
}

/** @param {AddressMap[]} maps @param {Moment} moment */
function showMaps(maps, moment) {
    const least = Math.max(...maps.map(({ length }) => length), MOST_ROWS) / MOST_ROWS;
    const power = 2 ** Math.floor(Math.log2(least));
    const rowBytes = power * [1, 1.5, 2].find((factor) => power * factor >= least);
    for (const map of maps) new MapView(map, rowBytes, moment);
    byId("map-scale").textContent = [
        `Each row is ${formatRoundBytes(rowBytes)} of addresses. Long stretches that were never used are left out.`,
        maps.some((map) => map.is_replay) ? "ebbpool can join free runs by moving their pages." : "",
    ].join(" ");
}
