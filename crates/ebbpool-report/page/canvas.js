// Keeps a canvas sharp and up to date: one pixel of it to each of the screen's, drawn at most once a frame.

/**
 * Calls `draw` whenever the canvas's size, the screen's density or the theme changes.
 * @param {HTMLCanvasElement} canvas
 * @param {(pen: CanvasRenderingContext2D, width: number, height: number, density: number) => void} draw
 *     The pen, the width and the height are in CSS pixels.
 * @returns {() => void} Asks for another drawing.
 */
function keepDrawn(canvas, draw) {
    let isAsked = false;
    const paint = () => {
        isAsked = false;
        const { width, height } = canvas.getBoundingClientRect();
        if (!width || !height) return;
        canvas.width = Math.round(width * devicePixelRatio);
        canvas.height = Math.round(height * devicePixelRatio);
        const pen = canvas.getContext("2d");
        pen.scale(devicePixelRatio, devicePixelRatio);
        pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
        pen.textBaseline = "middle";
        draw(pen, width, height, devicePixelRatio);
    };
    const ask = () => {
        if (!isAsked) requestAnimationFrame(paint);
        isAsked = true;
    };
    const watchDensity = () => {
        matchMedia(`(resolution: ${devicePixelRatio}dppx)`).addEventListener("change", watchDensity, { once: true });
        ask();
    };
    watchDensity();
    new ResizeObserver(ask).observe(canvas);
    theme.addEventListener("change", ask);
    return ask;
}

/** Where a pointer is on a canvas, in CSS pixels. @type {(canvas: Element, pointer: MouseEvent) => number[]} */
function pointOn(canvas, { clientX, clientY }) {
    const { left, top } = canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
}

/** For a point that keys have reached: scrolls to its canvas, and gives it as a pointer would. */
function bringIntoView(/** @type {Element} */ canvas, /** @type {number} */ x, /** @type {number} */ y) {
    canvas.scrollIntoView({ block: "nearest" });
    const { left, top } = canvas.getBoundingClientRect();
    return { clientX: left + x, clientY: top + y };
}

/** @type {(pen: CanvasRenderingContext2D, ...corners: number[][]) => void} */
function polygon(pen, ...corners) {
    pen.beginPath();
    for (const [x, y] of corners) pen.lineTo(x, y);
    pen.fill();
}
