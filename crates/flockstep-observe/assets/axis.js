// The values of a chart's vertical axis, and their labels.

/** About `count` round values from `low` to `high`, at least `least` apart. */
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find(factor => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length: Math.min(length, 20) }, (_, index) => (first + index) * gap);
}

/** Each tick with every digit that it has, so that no two read the same. All are in one notation. */
function labels(levels) {
  const exact = levels.map(level => +level.toPrecision(12));
  const isPlain = exact.every(level => level === 0 || (Math.abs(level) >= 1e-4 && Math.abs(level) < 1e7));
  const plain = level => level.toLocaleString("en-US", { maximumSignificantDigits: 12 });
  return exact.map(level => (isPlain || level === 0 ? plain(level + 0) : level.toExponential()));
}

/** An axis of about `count` ticks that has room for `least` to `most`. `share` is 0 at its foot and 1 at its top. */
function axis(least, most, count, { log, fromZero }) {
  const warp = log ? Math.log10 : value => value;
  let [low, high] = [warp(least), warp(most)];
  // Values come with seven digits, so a range that is narrower than that is flat.
  const isFlat = most - least <= Math.abs(most) * 1e-6;
  const room = isFlat ? (log ? 0.02 : Math.abs(high) * 0.05 || 1) : (high - low) * 0.05;
  [low, high] = [fromZero ? 0 : low - room, high + room];
  const share = value => (warp(value) - low) / (high - low);
  const within = levels => levels.filter(level => share(level) >= 0 && share(level) <= 1);
  const even = count => within(log ? ticks(10 ** low, 10 ** high, count) : ticks(low, high, count));
  let levels = even(count).length > 1 ? even(count) : even(2 * count);
  if (log && high - low > 1) {
    const factors = high - low > 3 ? [1] : [1, 3];
    levels = within(ticks(low - 1, high, count, 1).flatMap(power => factors.map(it => it * 10 ** power)));
  }
  return { share, levels, labels: labels(levels) };
}
