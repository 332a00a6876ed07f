// The shape of the data that the page is given, and searches in it.
// A position, `at`, is the number of operations done. All these files are joined into one script.
"use strict";

/**
 * @typedef {object} PageData
 * @property {string} title
 * @property {number} ops
 * @property {number} earlier The first operations, which stand for blocks that were live before the recording.
 * @property {boolean} is_still Whether there is one moment only.
 * @property {?Object<string, number>} pool The figures of a running pool with no log.
 * @property {number} peak_at
 * @property {string} recorder
 * @property {?number} shown_limit The smallest limit, rounded up as the verdict prints it.
 * @property {Figures} figures
 * @property {Series} timeline
 * @property {Mark[]} marks
 * @property {Failure[]} failures
 * @property {{step: number, lines: StreamLine[]}} stream_lines
 * @property {Blocks} blocks
 * @property {number[]} listed The positions whose largest blocks are all known, even if `blocks` does not have all.
 * @property {AddressMap[]} maps
 * @property {Breakdown} peak
 * @property {Breakdown} never_freed
 * @property {Site[]} sites
 * @property {string[]} frames
 * @property {string[]} streams
 *
 * @typedef {object} Figures
 * @property {number} allocations
 * @property {number} frees
 * @property {number} peak_live_bytes
 * @property {number} end_live_bytes
 * @property {?number} smallest_limit_bytes
 * @property {?number} recorded_peak_held_bytes
 * @property {?{held_bytes: number}} at_peak
 * @property {{needed_bytes: number, available_bytes: number}[]} failures
 * @property {number} recorded_failures
 *
 * @typedef {object} Series Bucket `i` covers the positions from `i * step + 1` to `(i + 1) * step`.
 * @property {number} step
 * @property {number} unit Bytes in one unit of the four series of memory.
 * @property {number[]} live_min
 * @property {number[]} live_max
 * @property {number[]} held Empty if the log was not replayed.
 * @property {?number[]} recorded_held
 * @property {?number[]} seconds
 *
 * @typedef {{at: number, kind: "release" | "move" | "recorded_release", bytes: number}} Mark
 * @typedef {{at: number, size: number, live_bytes: number, cause: string, sentence: string, site: number,
 *     stream: ?number}} Failure
 *
 * @typedef {{name: string, own: number[], frames: number[], reason: ?string}} Site Frames are innermost first. One with
 *     none has the reason.
 * @typedef {{stream: number, peak_bytes: number, peak_at: number, share_bytes: number, live: number[]}} StreamLine
 * @typedef {{has_all: boolean} & Record<"born" | "life" | "size" | "site" | "stream", number[]>} Blocks Columns,
 *     in the order of allocation. `born` counts from the block before, and `life` is 0 for one that is never freed.
 *
 * @typedef {object} AddressMap
 * @property {string} name
 * @property {boolean} is_replay
 * @property {boolean} knows_held If not, what lies between blocks is unknown.
 * @property {number} length Of the axis, which is the regions end to end.
 * @property {{offset: number, address: string}[]} regions
 * @property {number[]} moments The positions that it can show, ascending.
 * @property {{free: number, pending: number, private: number, largest_free: number}[]} totals One for each moment.
 * @property {Runs} runs
 * @property {Object<number, Split[]>} splits By the position of each failure that was searched.
 * @property {?Pinning} pinning
 *
 * @typedef {Record<"from" | "to" | "offset" | "bytes" | "state" | "live" | "blocks" | keyof Block, number[]>} Runs
 *     Columns. A run exists at the moments whose index is at least `from` and below `to`. The block is its largest,
 *     whose `size` is 0 if it equals `live`.
 * @typedef {{size: number, born: number, site: number, stream: number}} Block No two have the same `born`.
 * @typedef {Block & {offset: number, free_bytes: number}} Split
 * @typedef {Block & {pinned_bytes: number}} Pin
 * @typedef {{at: number, unit: string, total_bytes: number, rows: Pin[]}} Pinning
 * @typedef {{bytes: number, blocks: number}} Sum
 * @typedef {Sum & {name: string, stacks: number, paths: (Sum & {site: number})[]}} Group
 * @typedef {Sum & {by_site: Group[], by_size: Group[]}} Breakdown
 */

/** @type {PageData} */
const report = JSON.parse(document.getElementById("data").textContent);

/** @type {(value: number, low: number, high: number) => number} */
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/**
 * How many items pass `test`, given that those which do come first.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => boolean} test
 */
function partitionPoint(items, test) {
    let [low, high] = [0, items.length];
    while (low < high) {
        const middle = (low + high) >>> 1;
        if (test(items[middle])) low = middle + 1;
        else high = middle;
    }
    return low;
}

/**
 * The index of the number nearest to `target`.
 * @param {number[]} ascending
 * @param {number} target
 */
function nearest(ascending, target) {
    const above = Math.min(partitionPoint(ascending, (value) => value < target), ascending.length - 1);
    return above > 0 && target - ascending[above - 1] < ascending[above] - target ? above - 1 : above;
}

/**
 * The least and most live, and the most held, over the buckets that hold the positions `first` to `last`.
 * @param {number} first
 * @param {number} last
 */
function extremes(first, last) {
    const { step, unit, live_min, live_max, held, recorded_held } = report.timeline;
    let [least, most, pool, recorded] = [first < 1 ? 0 : Infinity, 0, 0, 0];
    for (let i = Math.max(0, bucketOf(first)); i <= bucketOf(last); i++) {
        least = Math.min(least, live_min[i]);
        most = Math.max(most, live_max[i]);
        pool = Math.max(pool, held[i] ?? 0);
        recorded = Math.max(recorded, recorded_held?.[i] ?? 0);
    }
    return {
        first: first < 1 ? 0 : bucketOf(first) * step + 1,
        last: Math.min(report.ops, (bucketOf(last) + 1) * step),
        least: least * unit,
        most: most * unit,
        pool: pool * unit,
        // What the allocator held before the first operation is in no bucket.
        recorded: last < 1 ? NaN : recorded * unit,
    };
}

/** Position 0, where nothing is live, is in no bucket and gives -1. @param {number} at */
const bucketOf = (at) => Math.ceil(at / report.timeline.step) - 1;

/** @type {(at: number) => ?number} */
const secondsAt = (at) => report.timeline.seconds?.[Math.max(0, bucketOf(at))] ?? null;
