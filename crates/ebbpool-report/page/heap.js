// One map at one moment, as ranges in order of address that cover its whole axis. Knows nothing of drawing.

/** The state of what no run covers. It follows those in the data: live, free, pending and mixed. */
const GAP = 4;

/**
 * @typedef {{offset: number, bytes: number, state: number, live: number, blocks: number, site: number,
 *     stream: number}} Stretch
 */

/**
 * @param {AddressMap} map
 * @param {number} moment An index in its moments.
 * @returns {Stretch[]}
 */
function rangesAt(map, moment) {
    const { from, to, offset, bytes, state, live, blocks, site, stream } = map.runs;
    const present = [];
    for (let i = 0; i < from.length; i++) if (from[i] <= moment && moment < to[i]) present.push(i);
    present.sort((a, b) => offset[a] - offset[b]);

    const ranges = [];
    let [end, region] = [0, 0];
    // Regions are not neighbours in the real address space, so a gap ends with its region.
    const fillTo = (limit) => {
        while (end < limit) {
            while (map.regions[region]?.offset <= end) region++;
            const stop = Math.min(limit, map.regions[region]?.offset ?? limit);
            ranges.push({ offset: end, bytes: stop - end, state: GAP, live: 0, blocks: 0, site: -1, stream: -1 });
            end = stop;
        }
    };
    for (const i of present) {
        fillTo(offset[i]);
        ranges.push({
            offset: offset[i],
            bytes: bytes[i],
            state: state[i],
            live: live[i],
            blocks: blocks[i],
            site: site[i],
            stream: stream[i],
        });
        end = Math.max(end, offset[i] + bytes[i]);
    }
    fillTo(map.length);
    return ranges;
}

/** @param {Stretch[]} ranges */
function totalsOf(ranges) {
    const totals = { live: 0, gaps: 0, largestGap: 0 };
    for (const { state, bytes, live } of ranges) {
        totals.live += live;
        if (state !== GAP) continue;
        totals.gaps += bytes;
        totals.largestGap = Math.max(totals.largestGap, bytes);
    }
    return totals;
}

/**
 * The range to describe for a pixel that covers the offsets from `start` to `end`: its largest with anything live,
 * since those are drawn however small, or else the one in its middle.
 * @type {(ranges: Stretch[], start: number, end: number) => Stretch | undefined}
 */
function rangeUnder(ranges, start, end) {
    const touched = ranges.slice(
        partitionPoint(ranges, ({ offset, bytes }) => offset + bytes <= start),
        partitionPoint(ranges, ({ offset }) => offset < end),
    );
    const live = touched.filter((range) => range.live).sort((a, b) => b.live - a.live);
    return live[0] ?? touched.findLast(({ offset }) => offset <= (start + end) / 2);
}

/** Addresses can pass 2^53. @type {(map: AddressMap, offset: number) => string} */
function addressOf({ regions }, offset) {
    const region = regions[partitionPoint(regions, (region) => region.offset <= offset) - 1];
    return `0x${(BigInt(region.address) + BigInt(offset - region.offset)).toString(16)}`;
}
