// Light or dark: the system's choice, until the reader makes one. Nothing is stored, as a sandboxed frame may not.

const theme = new EventTarget();

/** A colour of the style sheet, as `#rrggbb`. @param {string} name */
const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function startTheme() {
    const system = matchMedia("(prefers-color-scheme: dark)");
    const toggle = byId("theme");
    /** @type {?boolean} */
    let chosen = null;
    const isDark = () => chosen ?? system.matches;
    const apply = () => {
        document.documentElement.dataset.theme = isDark() ? "dark" : "light";
        toggle.textContent = isDark() ? "Light theme" : "Dark theme";
        theme.dispatchEvent(new Event("change"));
    };
    toggle.onclick = () => {
        chosen = !isDark();
        apply();
    };
    system.addEventListener("change", apply);
    toggle.hidden = false;
    apply();
}
