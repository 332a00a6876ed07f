// Numbers as text. The page is in English, so they do not follow the reader's locale.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** @type {(n: number) => string} */
const formatCount = new Intl.NumberFormat("en-US").format;

/** @type {(n: number, noun: string) => string} */
const counted = (n, noun) => `${formatCount(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @type {(text: string) => string} */
const capitalised = (text) => (text.startsWith("ebbpool") ? text : text.charAt(0).toUpperCase() + text.slice(1));

/** Ties round as they do in the verdict. */
const TWO_PLACES = new Intl.NumberFormat("en-US", {
    minimumFractionDigits: 2,
    maximumFractionDigits: 2,
    roundingMode: "halfEven",
    useGrouping: false,
});

/** @param {number} bytes */
function formatBytes(bytes) {
    let power = 0;
    while (bytes >= 1024 ** (power + 1) && power + 1 < BYTE_UNITS.length) power++;
    return `${power ? TWO_PLACES.format(bytes / 1024 ** power) : bytes} ${BYTE_UNITS[power]}`;
}

/** For an axis or a scale: no zeros after the point. @param {number} bytes */
const formatRoundBytes = (bytes) => formatBytes(bytes).replace(/\.00 |(\.\d)0 /, "$1 ");

/** For an axis, in a unit that tells it from a tick `step` away. @type {(bytes: number, step: number) => string} */
function formatTick(bytes, step) {
    const power = Math.floor(Math.log2(bytes) / 10);
    if (step * 50 >= 1024 ** power) return formatRoundBytes(bytes);
    return `${formatCount(Math.round(bytes / 1024 ** (power - 1)))} ${BYTE_UNITS[power - 1]}`;
}

/** @type {(part: number, whole: number) => string} */
function formatShare(part, whole) {
    const percent = whole ? (100 * part) / whole : 0;
    return percent > 0 && percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
}

/** @param {number} seconds */
function formatSeconds(seconds) {
    if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 3 : 1)} ms`;
    if (seconds < 120) return `${seconds.toFixed(3)} s`;
    const minutes = Math.floor(seconds / 60);
    const rest = `${minutes % 60} min ${Math.floor(seconds % 60)} s`;
    return minutes < 60 ? rest : `${Math.floor(minutes / 60)} h ${rest}`;
}

/** @type {(first: number, last: number) => string} */
const formatOperations = (first, last) =>
    first === last ? `Operation ${formatCount(first)}` : `Operations ${formatCount(first)} to ${formatCount(last)}`;

/** @param {Failure} failure */
const formatFailure = ({ size, cause }) => `${formatBytes(size)}, ${cause.replace("_", " ")}`;
