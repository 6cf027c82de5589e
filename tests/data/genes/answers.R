# Writes limma's and edgeR's answers for the tables that make.py has put in the working directory.
suppressMessages(library(edgeR))
load_table <- function(name) as.matrix(read.table(name))
save_table <- function(name, ...) write.table(format(cbind(...), digits = 17), name, quote = FALSE, row.names = FALSE)

X <- load_table("X")
if (file.exists("offset")) {
    study <- DGEList(load_table("counts"), lib.size = exp(load_table("offset")[, 1]))
    study <- estimateDisp(study, X, tagwise = FALSE)
    test <- glmQLFTest(glmQLFit(study, X))$table
    save_table("answer", theta = 1 / study$trended.dispersion, pvalue = test$PValue)
} else {
    fit <- lmFit(load_table("y"), X)
    describe <- function(name, moderated) {
        columns <- with(moderated, cbind(df.prior, s2.prior, s2.post, t[, 3], p.value[, 3]))
        colnames(columns) <- paste0(name, "_", c("prior_df", "prior_dispersion", "dispersion", "statistic", "pvalue"))
        columns
    }
    flat <- eBayes(fit)
    top <- topTable(flat, 3, Inf, sort.by = "none", confint = TRUE)
    trended <- eBayes(fit, trend = load_table("trend")[, 1])
    save_table("answer", describe("flat", flat), describe("trend", trended), lower = top$CI.L, fdr = top$adj.P.Val,
               joint_pvalue = eBayes(fit[, 2:3])$F.p.value)
}
