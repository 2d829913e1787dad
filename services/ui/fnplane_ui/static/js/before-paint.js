// Applies the saved theme. This is not a module, so it runs before the first paint and the wrong theme never flashes.
document.documentElement.dataset.theme = localStorage.getItem("fnplane-theme") ?? "";
