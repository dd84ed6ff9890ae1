// The parts that dropcast's pages are made of. Each takes HTML, unless it takes JSON.

#pragma once

#include "results/chart.h"
#include "tasks/task.h"

namespace dropcast::html {

using Texts = std::vector<std::string>;

/// All up to and with the heading.
std::string page_start(const std::string& title);
/// "mutual_information" as "Mutual information". `plain_title_of` does not escape it.
std::string title_of(const std::string& key);
std::string plain_title_of(const std::string& key);
/// All that comes from a summary goes through here, so it is escaped.
std::string cell(const Json& value);
std::string table(const Texts& heads, const std::vector<Texts>& rows);
/// One line for each object, with the first one's keys as the columns.
std::string object_table(const Json& objects);
std::string tiles(const Json& figures);
std::string section(std::string_view title, std::string_view note, const std::string& body);
std::string figure(const Chart& chart, std::string_view caption);
/// Lays some figures out side by side.
std::string figures(const std::string& html);
/// The figure for one of a summary's "curves", with these lines, or nothing for another name.
std::string curve_figure(const std::string& name, std::vector<Chart::Series> series);

}  // namespace dropcast::html
