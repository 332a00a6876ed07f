// One map at one moment, as ranges in order of address that cover its whole axis. Knows nothing of drawing.

/** The states in the data are live, free, pending, mixed and private. What no run covers is a gap. */
const [LIVE, GAP] = [0, 5];

/**
 * @typedef {{offset: number, bytes: number, state: number, live: number, blocks: number, largest?: Block}} Stretch
 */

/**
 * @param {AddressMap} map
 * @param {number} moment An index in its moments.
 * @returns {Stretch[]}
 */
function rangesAt(map, moment) {
    const { from, to, offset, bytes, state, live, blocks, size, born, site, stream } = map.runs;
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
            ranges.push({ offset: end, bytes: stop - end, state: GAP, live: 0, blocks: 0 });
            end = stop;
        }
    };
    for (const i of present) {
        fillTo(offset[i]);
        const largest = { size: size[i] || live[i], born: born[i], site: site[i], stream: stream[i] };
        ranges.push({
            offset: offset[i],
            bytes: bytes[i],
            state: state[i],
            live: live[i],
            blocks: blocks[i],
            largest: blocks[i] ? largest : undefined,
        });
        end = Math.max(end, offset[i] + bytes[i]);
    }
    fillTo(map.length);
    return ranges;
}

/** A marked block as a range of its own, since its run may have others. @type {(split: Split) => Stretch} */
function rangeOfSplit(split) {
    return { offset: split.offset, bytes: split.size, state: LIVE, live: split.size, blocks: 1, largest: split };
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
 * The range to describe at `offset`. A live one that is shorter than `reach` is drawn wider than it is, and comes
 * first if it is that near.
 * @type {(ranges: Stretch[], offset: number, reach: number) => Stretch | undefined}
 */
function rangeUnder(ranges, offset, reach) {
    const near = ranges.slice(
        partitionPoint(ranges, (range) => range.offset + range.bytes <= offset - reach),
        partitionPoint(ranges, (range) => range.offset < offset + reach),
    );
    const distance = (/** @type {Stretch} */ range) => Math.abs(range.offset - offset);
    const tiny = near.filter(({ live }) => live && live < reach).sort((a, b) => distance(a) - distance(b));
    return tiny[0] ?? near.find((range) => range.offset <= offset && offset < range.offset + range.bytes);
}

/** Addresses can pass 2^53. @type {(map: AddressMap, offset: number) => string} */
function addressOf({ regions }, offset) {
    const region = regions[partitionPoint(regions, (region) => region.offset <= offset) - 1];
    return `0x${(BigInt(region.address) + BigInt(offset - region.offset)).toString(16)}`;
}
