// Puts the page together. A section with nothing to show stays hidden.

function main() {
    startTheme();
    addEventListener("scroll", hideTooltip, { passive: true });
    showSummary();
    if (!report.ops) return;

    const moment = new Moment();
    if (!report.is_still) {
        byId("over-time").hidden = false;
        new Timeline(moment);
    }

    const maps = report.maps.filter((map) => map.length && map.moments.length);
    if (maps.length) {
        byId("addresses").hidden = false;
        showMomentControls(moment);
        showMaps(maps, moment);
    }
    moment.choose(report.failures[0]?.at ?? report.peak_at);

    byId("breakdowns").hidden = false;
    showBreakdown(byId("peak"), report.is_still ? "Live" : "Live at the peak", report.peak, "Nothing was live.");
    if (report.is_still) byId("never-freed").remove();
    else showBreakdown(byId("never-freed"), "Never freed", report.never_freed, "Every block was freed.");
    showPinning(maps, moment);
}

main();
