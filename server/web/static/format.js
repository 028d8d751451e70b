// Numbers, times and names as people read them. 64-bit integers may come as strings.

const INTEGER = new Intl.NumberFormat("en-US");
const SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹";

export function integer(value) {
  return INTEGER.format(value);
}

export function count(value, noun) {
  return `${integer(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function real(value) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  return size >= 1e4 || (size > 0 && size < 1e-3) ? value.toExponential(2) : value.toPrecision(4);
}

// A loss scale is nearly always a power of two.
export function powerOfTwo(value) {
  const exponent = Math.log2(value);
  if (!Number.isInteger(exponent)) return real(value);
  return `2${String(exponent)
    .replace("-", "⁻")
    .replace(/\d/g, (digit) => SUPERSCRIPTS[digit])}`;
}

export function percent(share, decimals = 0) {
  return Number.isFinite(share) ? `${(100 * share).toFixed(decimals)}%` : "–";
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let size = Number(value);
  let unit = 0;
  for (; size >= 1024 && unit + 1 < units.length; unit++) size /= 1024;
  return `${unit > 0 ? size.toFixed(1) : size}\u00a0${units[unit]}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)} s`;
  const whole = (unit) => Math.floor(seconds / unit);
  if (seconds < 60) return `${whole(1)} s`;
  if (seconds < 3600) return `${whole(60)} min ${whole(1) % 60} s`;
  if (seconds < 86400) return `${whole(3600)} h ${whole(60) % 60} min`;
  return `${whole(86400)} d ${whole(3600) % 24} h`;
}

// Until now, if there is no end.
export function elapsed(start, end) {
  return duration(((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000);
}

// In the browser's time zone.
export function dateTime(time) {
  const date = new Date(time);
  const local = new Date(date - date.getTimezoneOffset() * 60_000);
  return local.toISOString().slice(0, 19).replace("T", " ");
}

// OUT_OF_MEMORY is "Out of memory".
export function words(name) {
  const text = String(name);
  return text[0] + text.slice(1).toLowerCase().replaceAll("_", " ");
}
