const globals = { AbortController: "readonly", console: "readonly" };
module.exports = [require("@eslint/js").configs.recommended, { languageOptions: { globals } }];
